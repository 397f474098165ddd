"""Measuring or transforming one batch that is in memory."""

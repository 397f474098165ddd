"""The estimators. They hold parameters and statistics, and contain no pixel arithmetic."""

"""Readers and writers of files: images, mean images and model configurations."""

"""Small values that need only NumPy: layouts, statistics and the affine map."""

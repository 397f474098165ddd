"""Images of different sizes in one batch."""

"""What X can be, and how each kind becomes images. Validation and its messages live here."""

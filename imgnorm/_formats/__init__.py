"""Files other than images: mean images, model configurations and JSON."""

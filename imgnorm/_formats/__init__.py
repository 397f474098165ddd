"""Reading and writing files other than images: mean images, model configurations and JSON."""

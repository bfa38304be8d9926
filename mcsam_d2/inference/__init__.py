"""The model file, prediction and drawing."""

"""Reading and resizing images. No torch."""

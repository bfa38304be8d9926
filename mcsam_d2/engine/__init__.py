"""Configuration, training and checkpoints."""

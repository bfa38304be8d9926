"""Catalog entries, checks, and the training samples."""

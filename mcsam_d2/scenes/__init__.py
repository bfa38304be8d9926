"""Scenes of any size: tiles in, whole objects out. No torch."""

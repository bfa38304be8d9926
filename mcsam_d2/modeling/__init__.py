"""Plain torch modules, and the thin shells that register them with Detectron2."""

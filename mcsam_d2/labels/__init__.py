"""Label readers, which all give Detectron2 records. No torch."""

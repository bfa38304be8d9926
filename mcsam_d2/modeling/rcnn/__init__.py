"""Detectron2's Mask R-CNN, Cascade Mask R-CNN and RetinaNet, fitted to our data, precision and outputs."""

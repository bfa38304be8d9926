"""Detectron2's ResNet with ImageNet weights and a choice of activation."""

"""Scoring with Detectron2's evaluator."""

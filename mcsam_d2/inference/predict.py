"""Run a model on one image."""

import numpy as np
import torch
from detectron2.structures import Instances
from torch import nn


@torch.inference_mode()
def predict(model: nn.Module, pixels: np.ndarray) -> Instances:
    """`pixels` is `(H, W, 3)` RGB. The model must be in evaluation mode."""
    item = {"image": torch.from_numpy(pixels).permute(2, 0, 1), "height": pixels.shape[0], "width": pixels.shape[1]}
    return model([item])[0]["instances"]

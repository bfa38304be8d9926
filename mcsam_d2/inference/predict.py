"""Run a model on one image."""

import numpy as np
import torch
from detectron2.structures import Instances
from torch import nn


@torch.inference_mode()
def predict(model: nn.Module, pixels: np.ndarray, working_hw: tuple[int, int] | None = None) -> Instances:
    """`pixels` is `(H, W, 3)` RGB, and the masks are `BoxedMasks`. The model must be in evaluation mode."""
    image = torch.from_numpy(pixels).permute(2, 0, 1)
    return model([{"image": image, "boxed_masks": True, "working_hw": working_hw}])[0]["instances"]

"""From detections in the model's input to the image's own pixels, with masks that are drawn only inside their boxes."""

import math

import cv2
import numpy as np
import torch
from detectron2.structures import Instances

from mcsam_d2.modeling.masks import BoxedMasks, trim
from mcsam_d2.modeling.scaled import original_hw


def in_image(found: Instances, item: dict) -> dict[str, Instances]:
    height, width = original_hw(item)
    input_h, input_w = found.image_size
    found = Instances((height, width), **found.to("cpu").get_fields())
    found.pred_boxes.scale(width / input_w, height / input_h)
    found.pred_boxes.clip((height, width))
    found = found[found.pred_boxes.nonempty()]
    if found.has("pred_masks"):
        grids = found.pred_masks[:, 0].detach().numpy()
        found.pred_masks = BoxedMasks.from_patches(map(_paste, grids, found.pred_boxes.tensor.tolist()))
        found = found[torch.tensor([crop.size > 0 for crop in found.pred_masks.crops], dtype=torch.bool)]
        if not item.get("boxed_masks"):
            found.pred_masks = found.pred_masks.dense(height, width)
    return {"instances": found}


def _paste(probabilities: np.ndarray, box_xyxy: list[float]) -> tuple[np.ndarray, int, int]:
    """Stretch a grid over its box. The pixels are those of Detectron2's `paste_masks_in_image`."""
    x0, y0, x1, y1 = box_xyxy
    left, top = math.floor(x0), math.floor(y0)
    across, down = probabilities.shape[1] / (x1 - x0), probabilities.shape[0] / (y1 - y0)
    to_grid = np.array([[across, 0, (left + 0.5 - x0) * across - 0.5], [0, down, (top + 0.5 - y0) * down - 0.5]])
    size = (math.ceil(x1) - left, math.ceil(y1) - top)
    pasted = cv2.warpAffine(probabilities, to_grid, size, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    return trim((pasted >= 0.5).view(np.uint8) * np.uint8(255), left, top)

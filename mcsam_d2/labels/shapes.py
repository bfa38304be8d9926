"""COCO segmentations (polygons or RLE) as pixels."""

import numpy as np
from pycocotools import mask as coco_mask

Segmentation = list[list[float]] | dict


def to_rle(segmentation: Segmentation, height: int, width: int) -> dict:
    if isinstance(segmentation, list):
        return coco_mask.merge(coco_mask.frPyObjects(segmentation, height, width))
    if isinstance(segmentation["counts"], list):
        return coco_mask.frPyObjects(segmentation, height, width)
    return segmentation


def to_patch(segmentation: Segmentation, height: int, width: int) -> tuple[np.ndarray, int, int]:
    """The mask inside its box (uint8, 255 where covered), and the box's x, y."""
    x = y = 0
    if isinstance(segmentation, list):
        # Drawing polygons in their own box costs nothing for the rest of a large image.
        rings = [np.reshape(ring, (-1, 2)) for ring in segmentation]
        points = np.concatenate(rings)
        x, y = np.clip(points.min(0) - 1, 0, (width - 1, height - 1)).astype(int).tolist()
        width, height = np.clip(points.max(0) + 2 - (x, y), 1, (width - x, height - y)).astype(int).tolist()
        segmentation = [(ring - (x, y)).ravel().tolist() for ring in rings]
    rle = to_rle(segmentation, height, width)
    left, top, across, down = coco_mask.toBbox(rle).astype(int).tolist()
    return coco_mask.decode(rle)[top : top + down, left : left + across] * np.uint8(255), x + left, y + top

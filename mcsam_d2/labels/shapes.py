"""COCO segmentations (polygons or RLE) as pixels."""

from collections.abc import Sequence
from typing import Any

import hotcoco
import numpy as np
from pycocotools import mask as coco_mask

from mcsam_d2.labels.runs import counts_of, decode_counts, rle_of

# x, y, x, y, ... Records keep them in an `array.array`, as a list takes up to eight times the memory.
Ring = Sequence[float] | np.ndarray
Segmentation = Sequence[Ring] | dict


def encoder_for(height: int, width: int) -> Any:
    """pycocotools writes past its buffer if all of a mask's numbers reach 2 ** 24. hotcoco gives the same text."""
    return coco_mask if height * width < 1 << 24 else hotcoco.mask


def to_rle(segmentation: Segmentation, height: int, width: int) -> dict:
    """Compressed RLE, whose counts are text or bytes."""
    encoder = encoder_for(height, width)
    if not isinstance(segmentation, dict):
        parts = encoder.frPyObjects(segmentation, height, width)
        return parts[0] if len(parts) == 1 else encoder.merge(parts)
    if isinstance(segmentation["counts"], list):
        return encoder.frPyObjects(segmentation, height, width)
    return segmentation


def to_patch(segmentation: Segmentation, height: int, width: int) -> tuple[np.ndarray, int, int]:
    """The mask inside its box (uint8, 255 where covered), and the box's x, y."""
    if isinstance(segmentation, dict):
        return _rle_patch(segmentation["counts"], height)
    # Drawing polygons in their own box costs nothing for the rest of a large image.
    rings = [np.asarray(ring, float).reshape(-1, 2) for ring in segmentation]
    points = np.concatenate(rings)
    x, y = np.clip(points.min(0) - 1, 0, (width - 1, height - 1)).astype(int).tolist()
    width, height = np.clip(points.max(0) + 2 - (x, y), 1, (width - x, height - y)).astype(int).tolist()
    rle = to_rle([(ring - (x, y)).ravel().tolist() for ring in rings], height, width)
    left, top, across, down = coco_mask.toBbox(rle).astype(int).tolist()
    return coco_mask.decode(rle)[top : top + down, left : left + across] * np.uint8(255), x + left, y + top


def _rle_patch(counts: list[int] | str | bytes, height: int) -> tuple[np.ndarray, int, int]:
    runs = np.array(counts, np.int64) if isinstance(counts, list) else decode_counts([counts])[0]
    covered = runs[1::2] > 0
    lengths = runs[1::2][covered]
    if not len(lengths):
        return np.zeros((0, 0), np.uint8), 0, 0
    columns, rows = np.divmod(runs.cumsum()[1::2][covered] - lengths, height)
    top, bottom = int(rows.min()), int((rows + lengths).max())
    if bottom > height:  # A run goes on in the next column.
        top, bottom = 0, height
    starts = (columns - columns[0]) * (bottom - top) + rows - top
    across = (starts[-1] + lengths[-1] - 1) // (bottom - top) + 1
    inside = counts_of(starts, starts + lengths, across * (bottom - top))
    pixels = (np.arange(len(inside)) % 2 * 255).astype(np.uint8).repeat(inside)
    return pixels.reshape(across, -1).T, int(columns[0]), top


def from_patch(mask: np.ndarray, x: int, y: int, height: int, width: int) -> dict:
    """The RLE of an image with `mask` at x, y. What lies outside the image is cut off."""
    mask = mask[max(-y, 0) : max(height - y, 0), max(-x, 0) : max(width - x, 0)]
    columns, rows = np.nonzero(np.diff(mask.T > 0, prepend=False, append=False))
    edges = (columns + max(x, 0)) * height + rows + max(y, 0)
    edges, times = np.unique(edges, return_counts=True)  # Twice where a run goes on in the next column.
    return rle_of(edges[times == 1][::2], edges[times == 1][1::2], height, width)


def box_polygon(box_xywh: Sequence[float], height: int, width: int) -> list[float]:
    """The part of a box that lies in the image."""
    x, y, across, down = box_xywh
    x0, x1 = (float(min(max(value, 0), width)) for value in (x, x + across))
    y0, y1 = (float(min(max(value, 0), height)) for value in (y, y + down))
    return [x0, y0, x1, y0, x1, y1, x0, y1]

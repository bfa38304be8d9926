"""Instance masks that are stored only inside their boxes."""

import mmap
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

_MAP_NORESERVE = 0x4000  # Without it, Linux refuses to map more than its memory, even if few pages are touched.


class BoxedMasks:
    """`crops[i]` is a uint8 `(h, w)` patch, 255 where fully covered, that fills the pixel box `boxes_xyxy[i]`.

    It can be a field of Detectron2's `Instances`.
    """

    def __init__(self, crops: Sequence[np.ndarray], boxes_xyxy: Tensor) -> None:
        self.crops = list(crops)
        self.boxes_xyxy = boxes_xyxy

    @classmethod
    def from_patches(cls, patches: Iterable[tuple[np.ndarray, int, int]]) -> "BoxedMasks":
        """From (uint8 patch, x, y of its top-left corner)."""
        patches = list(patches)
        boxes = [(x, y, x + patch.shape[1], y + patch.shape[0]) for patch, x, y in patches]
        crops = [patch.copy() for patch, _, _ in patches]
        return cls(crops, torch.tensor(boxes, dtype=torch.int64).view(-1, 4))

    @classmethod
    def from_dense(cls, masks: Tensor) -> "BoxedMasks":
        """From boolean `(N, H, W)`."""
        return cls.from_patches(trim(mask.astype(np.uint8) * 255, 0, 0) for mask in masks.cpu().numpy())

    @classmethod
    def from_boxes(cls, boxes_xyxy: Tensor) -> "BoxedMasks":
        """Every pixel that each box touches."""
        whole = torch.cat([boxes_xyxy[:, :2].floor(), boxes_xyxy[:, 2:].ceil()], 1).long()
        return cls([np.full((y1 - y0, x1 - x0), 255, np.uint8) for x0, y0, x1, y1 in whole.tolist()], whole)

    def __len__(self) -> int:
        return len(self.crops)

    def __getitem__(self, index: Any) -> "BoxedMasks":
        chosen = torch.arange(len(self))[index.cpu() if isinstance(index, Tensor) else index].view(-1).tolist()
        return BoxedMasks([self.crops[i] for i in chosen], self.boxes_xyxy[chosen])

    def areas(self) -> Tensor:
        """In pixels."""
        return torch.tensor([crop.sum() / 255 for crop in self.crops], dtype=torch.float32)

    def crop_and_resize(self, boxes_xyxy: Tensor, side: int) -> Tensor:
        """`(N, side, side)`, 0 to 1: each mask on a grid over its box, as Detectron2's mask heads ask for it."""
        grids = np.zeros((len(self), side, side), np.uint8)
        boxes = (boxes_xyxy.cpu() - self.boxes_xyxy[:, :2].repeat(1, 2)).tolist()
        for grid, crop, (x0, y0, x1, y1) in zip(grids, self.crops, boxes, strict=True):
            across, down = (x1 - x0) / side, (y1 - y0) / side
            to_crop = np.array([[across, 0, x0 + across / 2 - 0.5], [0, down, y0 + down / 2 - 0.5]])
            if crop.size:
                grid[:] = cv2.warpAffine(crop, to_crop, (side, side), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
        return torch.from_numpy(grids) / 255

    def dense(self, height: int, width: int) -> Tensor:
        """Boolean `(N, height, width)`, as Detectron2 expects. Only the pages that a box touches take memory."""
        size = len(self) * height * width
        if sys.platform == "linux":
            pages = mmap.mmap(-1, size + 1, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        else:
            pages = mmap.mmap(-1, size + 1, access=mmap.ACCESS_COPY)
        masks = torch.frombuffer(pages, dtype=torch.bool)[:size].view(len(self), height, width)
        for mask, crop, (x0, y0, x1, y1) in zip(masks.numpy(), self.crops, self.boxes_xyxy.tolist(), strict=True):
            mask[y0:y1, x0:x1] = crop > 127
        return masks


def trim(patch: np.ndarray, x: int, y: int, above: int = 0) -> tuple[np.ndarray, int, int]:
    """Cut a patch at (x, y) down to the box of its values over `above`. With none, the result has no pixels."""
    covered = patch > above
    rows, columns = np.flatnonzero(covered.any(1)), np.flatnonzero(covered.any(0))
    if not len(rows):
        return patch[:0, :0], x, y
    return patch[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], x + int(columns[0]), y + int(rows[0])

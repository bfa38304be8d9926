"""The size at which a model sees an image, the same in training and prediction."""

from dataclasses import dataclass

import cv2
import numpy as np

from mcsam_d2.errors import InputError

MOST_WORKING_PIXELS = 40_000_000  # A model takes an image whole, and its memory grows with the pixels.


@dataclass(frozen=True)
class Sizing:
    square_px: int  # The longer side becomes this; if it is 0...
    scale: float  # ...both sides are multiplied by this.

    def factor(self, height: int, width: int) -> float:
        return self.square_px / max(height, width) if self.square_px else self.scale

    def working_hw(self, height: int, width: int) -> tuple[int, int]:
        factor = self.factor(height, width)
        return max(1, round(height * factor)), max(1, round(width * factor))

    def check(self, name: object, height: int, width: int) -> None:
        factor = self.factor(height, width)
        if height * width * factor**2 > MOST_WORKING_PIXELS:
            raise InputError(
                f"{name} has more than {MOST_WORKING_PIXELS:,} pixels at the model's scale of {factor:.2f}. "
                "Cut it into tiles."
            )


def resize(pixels: np.ndarray, size_hw: tuple[int, int]) -> np.ndarray:
    """Resize `(H, W, 3)`, averaging when it shrinks so that small objects do not alias."""
    shrinks = size_hw[0] * size_hw[1] < pixels.shape[0] * pixels.shape[1]
    return cv2.resize(pixels, size_hw[::-1], interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)

"""From stored values to 8-bit RGB: a stretch is fitted once for a scene, then applied to any part of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

_SAMPLE_PIXELS = 1 << 19
_TAIL = 0.005  # The share of values at each end that lies outside the bulk.
_REACH = 0.5  # How far outside the bulk black and white may lie, as a share of its width.
_LEAST_LEVELS = 16  # Fewer distinct values say too little about the step between them.
_FULL_SCALES = (1, 255, 1023, 2047, 4095, 10_000, 16_383, 32_767, 65_535)
# What files are padded with, often without saying so. They may also be real values, so they are still drawn.
_FILLS = (0, 65535, 32767, -32768, -9999, float(np.finfo(np.float32).min), float(np.finfo(np.float32).max))


@dataclass(frozen=True)
class Values:
    """One band or three, as they are stored."""

    data: np.ndarray  # (H, W, bands), real.
    missing: np.ndarray | None = None  # The same shape; true where there is no data. NaN need not be marked.

    @classmethod
    def of(cls, data: np.ndarray, nodata: tuple[float, ...] = (), hidden: np.ndarray | None = None) -> "Values":
        """`hidden` is `(H, W)`, from an alpha band or a mask. Complex values give their magnitude."""
        missing = None if hidden is None else np.broadcast_to(hidden[..., None], data.shape)
        for value in nodata:
            with np.errstate(over="ignore"):  # A value that the type cannot hold matches nothing.
                missing = data == value if missing is None else missing | (data == value)
        return cls(np.abs(data) if np.iscomplexobj(data) else data, missing)

    def part(self, x: int, y: int, width: int, height: int) -> "Values":
        return self.changed(lambda values: values[y : y + height, x : x + width])

    def changed(self, change: Callable[[np.ndarray], np.ndarray]) -> "Values":
        return Values(change(self.data), None if self.missing is None else change(self.missing))

    def absent(self) -> np.ndarray | None:
        """`(H, W)`: where no band has data. None if there is no such pixel."""
        missing = self.missing
        if self.data.dtype.kind == "f":
            missing = ~np.isfinite(self.data) if missing is None else missing | ~np.isfinite(self.data)
        if missing is None or not missing.any():
            return None
        return np.logical_and.reduce(list(np.moveaxis(missing, 2, 0)))  # Much quicker than all() along that axis.

    def padding_at(self, ys: Any, xs: Any) -> np.ndarray:
        """Whether these pixels hold a value that files are padded with."""
        return np.isin(self.data[ys, xs, 0], _FILLS)

    def sample(self, stride: int, x: int = 0, y: int = 0) -> np.ndarray:
        """The valid values on a grid over the whole scene, in which this part begins at `x`, `y`."""
        grid = np.s_[-y % stride :: stride, -x % stride :: stride]
        data = self.data[grid]
        valid = np.isfinite(data)
        return data[valid if self.missing is None else valid & ~self.missing[grid]]


def sample_stride(height: int, width: int) -> int:
    """Odd, so that it does not fall in step with a sensor's stripes or an enlargement by two."""
    return math.ceil(math.sqrt(height * width / _SAMPLE_PIXELS)) | 1


@dataclass(frozen=True)
class Stretch:
    """One straight line for all bands, which keeps their colours. The default leaves 8-bit values as they are."""

    black: float = 0.0
    white: float = 255.0
    decibels: bool = False  # The line is applied to the logarithm.

    @classmethod
    def fit(cls, sample: np.ndarray, decibels: bool = False) -> "Stretch":
        """`sample` holds valid values from all over a scene."""
        every = np.sort(sample.astype(np.float32) if sample.dtype.itemsize < 4 else sample)
        bulk = every[~np.isin(every, _FILLS)].astype(np.float64)
        if not bulk.size:
            return cls(0.0, float(every.max(initial=0)) or 1.0)
        if decibels and bulk[bulk.size // 2] > 0:  # Mostly negative values are decibels already.
            logarithms = _decibels(bulk[bulk > 0])
            return cls(*_ends(logarithms, logarithms, from_zero=False), decibels=True)
        if white := _white_of_8_bits(bulk):
            return cls(0.0, white)
        return cls(*_ends(bulk, every, from_zero=True))

    def apply(self, values: Values) -> np.ndarray:
        """`(H, W, 3)` uint8. A pixel is black where none of its bands has data."""
        pixels = values.data
        if pixels.dtype != np.uint8 or self != Stretch():
            tabled = pixels.dtype == np.uint16 and pixels.size > 1 << 17
            levels = self._levels(np.arange(1 << 16, dtype=np.uint16)).astype(np.uint8).take if tabled else self._levels
            pixels = np.empty(pixels.shape, np.uint8)
            rows = max(1, _SAMPLE_PIXELS // pixels.shape[1])  # In strips, since floats take four times the memory.
            for y in range(0, len(pixels), rows):
                pixels[y : y + rows] = levels(values.data[y : y + rows])
        if values.missing is not None and (absent := values.absent()) is not None:
            pixels = pixels * ~absent[..., None]
        return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.shape[2] == 1 else np.ascontiguousarray(pixels)

    def _levels(self, data: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            data = data.astype(np.result_type(data, np.float32), copy=False)
            levels = ((_decibels(data) if self.decibels else data) - self.black) * (255 / (self.white - self.black))
            return np.where(np.isfinite(data), np.fmin(np.fmax(levels, 0), 255).round(), 0)  # fmax drops NaN.


def _decibels(values: np.ndarray) -> np.ndarray:
    """Of power. Amplitudes would take a factor of 20, which the stretch cancels."""
    return 10 * np.log10(values)


def _white_of_8_bits(ordered: np.ndarray) -> float:
    """What 255 became, if these are an 8-bit picture's values times some factor; else 0."""
    gaps = np.diff(ordered)
    gaps = gaps[gaps > 1e-5 * ordered[-1]]  # Smaller ones are rounding in floats.
    if ordered[0] < 0 or not _LEAST_LEVELS <= gaps.size <= 255:
        return 0.0
    steps = np.round(gaps / gaps[gaps < 1.5 * gaps.min()].mean()).sum()
    white, top = 255 * float(gaps.sum() / steps), float(ordered[-1])
    if top > 1.002 * white:
        return 0.0
    # With any other factor, the picture may as well have fewer levels and reach white.
    return white if np.isclose(white, _FULL_SCALES, rtol=0.01).any() else top


def _ends(bulk: np.ndarray, every: np.ndarray, from_zero: bool) -> tuple[float, float]:
    """Black and white, from sorted values.

    An 8-bit product runs from zero to about its brightest value. Those are taken where they lie near the bulk, so
    that it and a deeper copy look alike, while a glint, a hot pixel or an offset costs little contrast.
    """
    skipped = int(_TAIL * bulk.size)
    low, high = float(bulk[skipped]), float(bulk[-1 - skipped])
    if low == high:  # A few objects on flat ground.
        low, high = (float(end) for end in (bulk if bulk[0] < bulk[-1] else every)[[0, -1]])
        return low, high if high > low else low + (abs(low) or 1)
    reach = _REACH * (high - low)
    return 0.0 if from_zero and 0 <= low <= reach else low, float(every[every <= high + reach][-1])

"""The pixels that a model sees: `(H, W, 3)` uint8 RGB, upright, from a file, a window of one, or an array."""

from collections.abc import Generator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.features import geometry_mask
from rasterio.transform import Affine

from mcsam_d2.errors import InputError
from mcsam_d2.imagery.faults import BadImage
from mcsam_d2.imagery.photo import open_photo
from mcsam_d2.imagery.raster import Window, open_raster, versions
from mcsam_d2.imagery.settings import DEFAULT, PixelSettings
from mcsam_d2.imagery.stretch import Stretch, Values, sample_stride

# What counts as an image in a folder. A file that is named is read whatever its suffix.
SUFFIXES = {".bmp", ".j2k", ".jp2", ".jpeg", ".jpg", ".jxl", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
SUFFIXES |= {".bil", ".bip", ".bsq", ".img", ".nitf", ".ntf"}
MOST_PIXELS = 100_000_000
_MOST_SCENE_PIXELS = 500_000_000  # Of a PNG or JPEG, which is decoded whole for its windows.


def image_size(path: str | Path) -> tuple[int, int]:
    """Height and width of the upright image, from its header."""
    with open_photo(Path(path)) as photo:
        if photo:
            return photo.size_hw
    with open_raster(Path(path)) as raster:
        return raster.height, raster.width


def read_image(path: str | Path, settings: PixelSettings = DEFAULT) -> np.ndarray:
    values, stretch = _read_whole(Path(path), settings, MOST_PIXELS)
    return stretch.apply(values)


def read_record(record: dict, settings: PixelSettings = DEFAULT) -> np.ndarray:
    """A record's image, or the part that its "window" (x, y, width, height) names. Its "hidden" ground is black."""
    path = Path(record["file_name"])
    if not record.get("window"):
        return read_image(path, settings)
    check_window(path, record["window"], image_size(path))
    _limit(path, record["window"][3], record["window"][2], MOST_PIXELS)
    [(_, pixels)] = read_windows(path, settings, [tuple(record["window"])])
    if "hidden" in record:
        pixels[covered(record["hidden"], *pixels.shape[:2])] = 0
    return pixels


def read_shown(record: dict, settings: PixelSettings = DEFAULT) -> np.ndarray:
    """For a picture: as `read_record`, with the "unlabelled" ground darker."""
    pixels = read_record(record, settings)
    if "unlabelled" in record:
        pixels[covered(record["unlabelled"], *pixels.shape[:2])] //= 3
    return pixels


def covered(shape: Any, height: int, width: int) -> np.ndarray:
    """The pixels whose centres lie in a shapely polygon."""
    return geometry_mask([shape], (height, width), Affine.identity(), invert=True)


def read_windows(
    path: Path, settings: PixelSettings, windows: Sequence[Window], stretch: Stretch | None = None
) -> Generator[tuple[Values, np.ndarray], None, None]:
    """Each window's values, and its pixels under the whole scene's stretch, which the caller may have at hand."""
    if len(windows) == 1 and not any(windows[0][:2]) and windows[0][:1:-1] == image_size(path):
        whole, stretch = _read_whole(path, settings, MOST_PIXELS)
        yield whole, stretch.apply(whole)
    elif stretch := stretch or scene_stretch(path, settings):
        with open_raster(path, settings) as raster:
            yield from ((values, stretch.apply(values)) for values in raster.read_each(windows))
    else:
        whole, stretch = _decoded(path, settings, versions(path))
        for window in windows:
            values = whole.part(*window)
            yield values, stretch.apply(values).copy()


def scene_stretch(path: Path, settings: PixelSettings) -> Stretch | None:
    """None if the format has to be decoded from its start."""
    return _stretch_for_windows(path, settings, versions(path, with_sources=False))


def read_array(array: np.ndarray, settings: PixelSettings = DEFAULT, name: object = "The array") -> np.ndarray:
    """`(H, W)` or `(H, W, bands)`, read as a file of the same values would be. A masked array's mask counts."""
    values, stretch = _of_array(array, settings, name)
    return stretch.apply(values)


def _of_array(array: np.ndarray, settings: PixelSettings, name: object) -> tuple[Values, Stretch]:
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "buifc":
        raise InputError(f"{name} is {array.dtype} of shape {array.shape}. Give numbers as (height, width, bands).")
    array = np.atleast_3d(array)
    count = array.shape[2]
    bands = settings.choose_bands(name, count, list(range(1, count + 1)))
    array = array if bands == list(range(1, count + 1)) else array[..., np.subtract(bands, 1)]
    hidden = np.ma.getmaskarray(array).all(axis=2) if np.ma.is_masked(array) else None
    values = Values.of(np.ma.getdata(array), settings.nodata, hidden)
    if array.dtype == np.uint8:
        return values, Stretch()
    return values, Stretch.fit(values.sample(sample_stride(*array.shape[:2])), settings.decibels)


def check_window(path: Path, window: Window, size_hw: tuple[int, int]) -> None:
    x, y, width, height = window
    if not (0 <= x < x + width <= size_hw[1] and 0 <= y < y + height <= size_hw[0]):
        raise BadImage(
            path,
            f"{path} is {size_hw[1]} x {size_hw[0]} px, but its labels are for a window of {width} x {height} px "
            f"at {x}, {y}.",
            "Use the image that was labelled.",
        )


def _read_whole(path: Path, settings: PixelSettings, most_pixels: int) -> tuple[Values, Stretch]:
    with open_photo(path) as photo:
        if photo and not any(Path(f"{path}{suffix}").exists() for suffix in (".msk", ".aux.xml")):
            _limit(path, *photo.size_hw, most_pixels)
            if (array := photo.plain_values()) is not None:
                return _of_array(photo.upright(array), settings, path)
        with open_raster(path, settings) as raster:
            _limit(path, raster.height, raster.width, most_pixels)
            whole = raster.read()
            return whole.changed(photo.upright) if photo else whole, raster.fit_stretch(whole)


def _limit(path: Path, height: int, width: int, most_pixels: int) -> None:
    if height * width > most_pixels:
        remedy = "Cut it into tiles." if most_pixels == MOST_PIXELS else "Convert it to a GeoTIFF."
        raise BadImage(path, f"{path} has more than {most_pixels:,} pixels.", remedy)


# In both caches, `version` keeps a file that has been rewritten from being served as it was.
@lru_cache(1 << 16)
def _stretch_for_windows(path: Path, settings: PixelSettings, version: object) -> Stretch | None:
    with open_raster(path, settings) as raster:
        return raster.fit_stretch() if raster.seeks else None


@lru_cache(4)
def _decoded(path: Path, settings: PixelSettings, version: object) -> tuple[Values, Stretch]:
    return _read_whole(path, settings, _MOST_SCENE_PIXELS)

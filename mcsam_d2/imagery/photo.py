"""JPEG and PNG through Pillow, which opens a small file in a fraction of GDAL's time and knows its EXIF turn."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from struct import error as StructError

import numpy as np
from PIL import ExifTags, Image
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from mcsam_d2.imagery.faults import BadImage

_QUARTER_TURNS = {3: 2, 4: 2, 5: 1, 8: 1, 6: 3, 7: 3}  # By EXIF orientation.
_MIRRORED = (2, 4, 5, 7)
_FAULTS = (SyntaxError, OSError, ValueError, EOFError, StructError)


class Photo:
    def __init__(self, image: ImageFile) -> None:
        self._image = image
        exif = Image.Exif()
        with suppress(*_FAULTS):  # Viewers ignore a damaged tag too.
            exif.load(image.info.get("exif", b""))
        self._orientation = exif.get(ExifTags.Base.Orientation, 1)
        self._turns = _QUARTER_TURNS.get(self._orientation, 0)
        self.is_turned = self._orientation in range(2, 9)
        self.size_hw = image.size if self._turns % 2 else image.size[::-1]

    def plain_values(self) -> np.ndarray | None:
        """`(H, W, 1 or 3)` uint8 as stored. None for any other kind or a damaged file, which are GDAL's to judge."""
        image = self._image
        # Pillow calls 16-bit colour "RGB" too, and would drop its low bytes.
        other_depth = image.format == "PNG" and [tile[3] for tile in image.tile] != [image.mode]
        if image.mode not in ("L", "RGB") or other_depth or "transparency" in image.info:
            return None
        try:
            return np.atleast_3d(np.array(image))
        except _FAULTS:
            return None

    def upright(self, pixels: np.ndarray) -> np.ndarray:
        """Labelling tools and Detectron2 show a photograph turned as its EXIF tag says."""
        mirrored = pixels[:, ::-1] if self._orientation in _MIRRORED else pixels
        return np.ascontiguousarray(np.rot90(mirrored, self._turns))


@contextmanager
def open_photo(path: Path) -> Iterator[Photo | None]:
    """None for another format. The content decides, not the suffix."""
    if not os.path.isfile(path):  # noqa: PTH113, pathlib raises for a name that is too long.
        raise BadImage(path, f"The image {path} does not exist.", "Check the path.")
    image = None
    for kind in (JpegImageFile, PngImageFile):  # Not Image.open, which has a limit on size of its own.
        with suppress(*_FAULTS):
            image = image or kind(path)
    try:
        yield Photo(image) if image else None
    finally:
        if image:
            image.close()

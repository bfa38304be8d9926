"""An image file opened with GDAL, read window by window, as it is stored (no EXIF turn)."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader, MemoryFile

from mcsam_d2.imagery.faults import unreadable
from mcsam_d2.imagery.settings import DEFAULT, PixelSettings
from mcsam_d2.imagery.stretch import Stretch, Values, sample_stride
from mcsam_d2.imagery.vrt import is_vrt, plain_vrt

Window = tuple[int, int, int, int]  # x, y, width, height

# Only formats that hold their own pixels. Others can name any file or address, whatever their suffix.
_RAW_DRIVERS = ("ENVI", "EHdr")  # Bare values, which a header beside them describes.
_SEEKING_DRIVERS = ("GTiff", "JP2OpenJPEG", "HFA", "NITF", "LAN", "COSAR", *_RAW_DRIVERS)
_DRIVERS = [*_SEEKING_DRIVERS, "PNG", "JPEG", "JPEGXL", "BMP", "WEBP", "GIF", "PNM", "TGA", "AAIGrid"]
_MOSAIC_DRIVERS = ["GTiff", "JP2OpenJPEG", "HFA", "NITF", "PNG", "JPEG"]  # Known by their first bytes.
# With any other suffix, a damaged image that has a header beside it would be read as bare values.
_RAW_SUFFIXES = ("", ".bil", ".bin", ".bip", ".bsq", ".dat", ".flt", ".img", ".raw")
_OPTIONS = {
    "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",  # GDAL would open a .ovr or .msk beside the file with any driver.
    "CPL_VSIL_CURL_ALLOWED_FILENAME": "none",
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": "NO",  # That quick path takes a cut file without complaint.
    "VRT_NUM_THREADS": "1",  # Other threads would lack these options.
}
_SCAN_PIXELS = 1 << 20
_LEAST_CACHE_BYTES = 16 << 20

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)  # Most training images have no place on Earth.


@contextmanager
def open_raster(path: Path, settings: PixelSettings = DEFAULT) -> Iterator["Raster"]:
    try:
        with ExitStack() as stack:
            stack.enter_context(rasterio.Env(**_OPTIONS))
            source = stack.enter_context(_open_mosaic(path) if is_vrt(path) else _open_with_header(path))
            mask_file = Path(f"{path}.msk")
            mask = stack.enter_context(_open(mask_file)) if mask_file.is_file() else None
            if mask and mask.shape != source.shape:
                raise unreadable(path, f"{mask_file.name} has another size", "Remove that mask file.")
            yield Raster(path, source, settings, mask)
    except RasterioError as error:
        cause = str(error.__cause__ or error)
        if cause.endswith("supported file format."):
            cause = "it is damaged, or not PNG, JPEG, TIFF, JPEG 2000 or another format in docs/imagery.md"
            raise unreadable(path, cause, "Replace it, or convert it with gdal_translate.") from error
        raise unreadable(path, cause) from error


def versions(path: Path, with_sources: bool = True) -> tuple[tuple[str, int, int], ...]:
    """The name, time and size of each file that bears on an image's pixels."""
    files = [path, Path(f"{path}.msk"), Path(f"{path}.aux.xml")]
    files += _mosaic(path, _version(path))[1] if is_vrt(path) and with_sources else ()
    return tuple(_version(file) for file in files if file.is_file())


def _version(file: Path) -> tuple[str, int, int]:
    status = file.stat()
    return str(file.absolute()), status.st_mtime_ns, status.st_size


@lru_cache(16)
def _mosaic(path: Path, version: object) -> tuple[bytes, tuple[Path, ...]]:
    text, sources = plain_vrt(path)
    with rasterio.Env(**_OPTIONS):
        for source in sources:
            if Path(f"{source}.msk").is_file():  # GDAL is not shown the files beside a source.
                remedy = "Move the mask inside, with gdal_translate --config GDAL_TIFF_INTERNAL_MASK YES."
                raise unreadable(path, f"its source {source.name} has its mask in a .msk file", remedy)
            try:
                _open(source, _MOSAIC_DRIVERS).close()
            except RasterioError as error:
                cause = (
                    f"its source {source.name} is not a sound TIFF, JPEG 2000, PNG, JPEG, NITF or Erdas Imagine file"
                )
                raise unreadable(path, cause, "Build the mosaic from such files.") from error
    return text, sources


@contextmanager
def _open_mosaic(path: Path) -> Iterator[DatasetReader]:
    with MemoryFile(_mosaic(path, _version(path))[0], ext=".vrt") as file, DatasetReader(file.name, "VRT") as source:
        yield source


@contextmanager
def _open_with_header(path: Path) -> Iterator[DatasetReader]:
    names = [f"{name}{suffix}" for name in (path.name, path.stem) for suffix in (".hdr", ".HDR")]
    headers = filter(Path.is_file, map(path.with_name, names)) if path.suffix.lower() in _RAW_SUFFIXES else iter(())
    if (header := next(headers, None)) is None:
        with _open(path) as source:
            yield source
        return
    # GDAL has to see the header, but no other file beside the image.
    with TemporaryDirectory() as view, rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="FALSE"):
        for file in (path, header):
            Path(view, file.name).symlink_to(file.absolute())
        with _open(Path(view, path.name)) as source:
            least_bytes = source.count * source.height * source.width * np.dtype(source.dtypes[0]).itemsize
            if source.driver in _RAW_DRIVERS and path.stat().st_size < least_bytes:  # GDAL would pad it with zeros.
                raise unreadable(path, f"it is shorter than {header.name} says")
            yield source


def _open(path: Path, drivers: list[str] = _DRIVERS) -> DatasetReader:
    source = DatasetReader(str(path.absolute()), driver=drivers)  # Absolute, so that no name reads as an address.
    if source.tags(ns="OVERVIEWS"):  # GDAL follows this on the first look at a mask, even to an address.
        source.close()
        raise unreadable(path, "it names another file for its overviews", "Copy it with gdal_translate.")
    return source


class Raster:
    def __init__(self, path: Path, source: DatasetReader, settings: PixelSettings, mask: DatasetReader | None) -> None:
        self.source, self._settings, self._mask = source, settings, mask
        self.height, self.width = source.shape
        self.seeks = source.driver in (*_SEEKING_DRIVERS, "VRT")  # A window can be read without all before it.
        kinds = list(source.colorinterp)
        colours = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
        own = [band for band, kind in enumerate(kinds, 1) if kind != ColorInterp.alpha] or [1]
        if set(colours) <= set(kinds):
            own = [kinds.index(colour) + 1 for colour in colours]
        self._palette = None
        if kinds[0] == ColorInterp.palette:
            entries = list(source.colormap(1).values())
            self._palette = np.array([*entries, (0, 0, 0, 0)], np.uint8)  # The last serves values without an entry.
            own = [1, 2, 3]
        self._bands = settings.choose_bands(path, source.count if self._palette is None else 3, own)
        types = {source.dtypes[band - 1] for band in (self._bands if self._palette is None else [1])}
        if len(types) > 1:
            remedy = "Choose bands of one type with --bands, or convert it with gdal_translate -ot."
            raise unreadable(path, f"its bands mix {' and '.join(sorted(types))}", remedy)
        self._is_8_bit = types == {"uint8"}
        # GDAL marks the fourth of four 8-bit bands as alpha by default. One that is chosen is data.
        alphas = [band for band, kind in enumerate(kinds, 1) if kind == ColorInterp.alpha and band not in self._bands]
        self._alpha = alphas[0] if alphas else None
        self._has_inner_mask = source.mask_flag_enums[0] == [MaskFlags.per_dataset]
        self._nodata = _declared_nodata(path, source) + settings.nodata

    def read(self, window: Window | None = None) -> Values:
        x, y, width, height = window or (0, 0, self.width, self.height)
        area = ((y, y + height), (x, x + width))
        covers = []  # Each is 0 where there is no data.
        if self._palette is None:
            data, nodata = np.moveaxis(self.source.read(self._bands, window=area), 0, 2), self._nodata
        else:
            numbers = self.source.read([1], window=area)[0]
            data, nodata = self._palette.take(numbers, axis=0, mode="clip"), ()
            covers += [data[..., 3], ~np.isin(numbers, self._nodata)]
            data = data[..., np.subtract(self._bands, 1)]
        if self._alpha:
            covers += list(self.source.read([self._alpha], window=area))
        if self._has_inner_mask:
            covers += list(self.source.read_masks([1], window=area))
        if self._mask:
            covers += list(self._mask.read([1], window=area))
        return Values.of(data, nodata, ~np.logical_and.reduce(covers) if covers else None)

    def fit_stretch(self, whole: Values | None = None) -> Stretch:
        """The scene's one stretch, in bounded memory. Pass `whole` if it has been read already."""
        if self._palette is not None:
            return Stretch()
        if self._is_8_bit:
            return Stretch(white=2 ** int(self.source.tags(1, "IMAGE_STRUCTURE").get("NBITS", 8)) - 1)
        stride = sample_stride(self.height, self.width)
        if whole:
            return Stretch.fit(whole.sample(stride), self._settings.decibels)
        with rasterio.Env(GDAL_CACHEMAX=self._cache_bytes(self.source.block_shapes[0][0])):
            samples = [self.read(window).sample(stride, *window[:2]) for window in self._parts()]
        return Stretch.fit(np.concatenate(samples), self._settings.decibels)

    def read_each(self, windows: Sequence[Window]) -> Iterator[Values]:
        """In memory that does not grow with their number. They should run row by row."""
        with rasterio.Env(GDAL_CACHEMAX=self._cache_bytes(max(window[3] for window in windows))):
            yield from map(self.read, windows)

    def _cache_bytes(self, rows: int) -> int:
        """A file in strips is decoded across its whole width, so its rows are kept for the windows beside."""
        block_height, block_width = self.source.block_shapes[0]
        if block_width < self.width and self.source.driver != "VRT":
            return _LEAST_CACHE_BYTES
        pixel_bytes = self.source.count * np.dtype(self.source.dtypes[0].replace("_int16", "64")).itemsize
        return max(_LEAST_CACHE_BYTES, int(1.1 * (rows + 2 * block_height) * self.width * pixel_bytes))

    def _parts(self) -> Iterator[Window]:
        """Windows of whole blocks that cover the scene, so that each block is decoded once."""
        block_height, block_width = self.source.block_shapes[0]
        width = min(self.width, block_width * max(1, _SCAN_PIXELS // (block_height * block_width)))
        height = block_height * max(1, _SCAN_PIXELS // (block_height * width))
        for y in range(0, self.height, height):
            for x in range(0, self.width, width):
                yield x, y, min(width, self.width - x), min(height, self.height - y)


@contextmanager
def with_side_files(path: Path, source: DatasetReader) -> Iterator[DatasetReader]:
    """Opened again with the files beside it in view. Ask it only for nodata and its place, which follow no link."""
    if source.driver == "VRT":
        yield source
        return
    with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE"), DatasetReader(path.absolute(), source.driver) as again:
        yield again


def _declared_nodata(path: Path, source: DatasetReader) -> tuple[float, ...]:
    declared = source.nodatavals
    if Path(f"{path}.aux.xml").is_file():
        with with_side_files(path, source) as again:
            declared = again.nodatavals
    return tuple({value for value in declared if value is not None})

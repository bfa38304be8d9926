import numpy as np
import pytest
import rasterio
from PIL import Image, ImageOps

from mcsam_d2.errors import InputError
from mcsam_d2.imagery.read import read_image

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
RGB = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P", "1"])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_8_bit_is_taken_as_it_is(mode, suffix, tmp_path):
    image = Image.fromarray(RGB).convert(mode)
    image.save(tmp_path / f"é a{suffix}")
    assert np.array_equal(read_image(tmp_path / f"é a{suffix}"), image.convert("RGB"))


@pytest.mark.parametrize(
    ("dtype", "top", "nodata"), [("uint16", 2047, 65535), ("float32", 1, np.nan), ("complex64", 9, 0)]
)
def test_other_types_are_stretched_by_their_valid_pixels(dtype, top, nodata, tmp_path):
    values = ((RGB[..., 0] + 1.0) / 256 * top).astype(dtype)
    values[:20] = nodata
    declared = None if np.isnan(nodata) else nodata
    with rasterio.open(tmp_path / "a.tif", "w", width=60, height=40, count=1, dtype=dtype, nodata=declared) as file:
        file.write(values, 1)
    pixels = read_image(tmp_path / "a.tif")
    assert not pixels[:20].any()
    assert np.abs(pixels[20:].astype(int) - RGB[20:, :, :1]).max() <= 3


@pytest.mark.parametrize("orientation", range(1, 9))
def test_photographs_are_turned_upright(orientation, tmp_path):
    exif = Image.Exif()
    exif[0x112] = orientation
    Image.fromarray(RGB[..., 0]).save(tmp_path / "a.jpg", exif=exif)
    expected = np.array(ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg")))
    assert np.abs(read_image(tmp_path / "a.jpg")[..., 0].astype(int) - expected).max() <= 2


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
@pytest.mark.parametrize("kept", [0, 0.6])
def test_a_cut_file_is_refused(name, kept, tmp_path):
    Image.fromarray(RGB).save(tmp_path / name)
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(data[: int(kept * len(data))])
    with pytest.raises(InputError, match=f"Cannot read the image .*{name}"):
        read_image(tmp_path / name)

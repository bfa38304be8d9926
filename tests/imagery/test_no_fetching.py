"""Files that name an address. The address is a server of the test's own, which must hear nothing."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import rasterio

from mcsam_d2.errors import InputError
from mcsam_d2.geo.layers import read_layer
from mcsam_d2.geo.place import read_place
from mcsam_d2.imagery.read import image_size, read_image, read_record

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
VRT = """<VRTDataset rasterXSize="8" rasterYSize="8"><Metadata><MDI key="INTERNAL_MASK_FLAGS_1">2</MDI></Metadata>
<VRTRasterBand dataType="Byte" band="1"><SimpleSource><SourceFilename>{}</SourceFilename></SimpleSource>
</VRTRasterBand></VRTDataset>"""
PAM = '<PAMDataset><Metadata domain="OVERVIEWS"><MDI key="OVERVIEW_FILE">{}</MDI></Metadata></PAMDataset>'


@pytest.fixture(params=["", "/vsicurl/"])
def address(request, monkeypatch):
    heard = []

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):  # Every request is refused, and so logged.
            heard.append(self.path)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("GDAL_HTTP_TIMEOUT", "2")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"{request.param}http://127.0.0.1:{server.server_port}/b.tif"
        server.shutdown()
    assert not heard


def test_a_vrt_named_as_an_image_is_refused(address, tmp_path):
    (tmp_path / "a.tif").write_text(VRT.format(address))
    for read in (image_size, read_image):
        with pytest.raises(InputError, match=r"a\.tif .*not PNG, JPEG, TIFF"):
            read(tmp_path / "a.tif")
        with pytest.raises(InputError, match="does not exist"):
            read(address)


@pytest.mark.parametrize(
    "text",
    [
        VRT,
        VRT.replace("SourceFilename", "sourcefilename"),
        VRT.replace("<SimpleSource><SourceFilename>{}</SourceFilename>", '<SimpleSource SourceFilename="{}">'),
        VRT.format("inner.tif").replace("<SourceFilename>", '<SourceFilename relativeToVRT="1">'),
        VRT.replace("SimpleSource", "Overview"),
        VRT.replace('band="1"', 'band="1" subClass="VRTRawRasterBand"'),
        VRT.format("a.tif").replace("<SourceFilename>", '<SourceFilename relativeToVRT="1">'),
    ],
)
def test_a_mosaic_reads_only_images_on_this_machine(text, address, tmp_path, write):
    for name in (tmp_path / "inner.tif", f"{write(np.ones((8, 8), np.uint8), 'a.tif')}.ovr"):
        Path(name).write_text(VRT.format(address))
    (tmp_path / "a.vrt").write_text(text.format(address))
    for read in (read_image, read_place):
        with suppress(InputError):
            read(tmp_path / "a.vrt")


@pytest.mark.parametrize("name", ["a.geojson", "a.gpkg", "a.shp"])
def test_polygons_that_name_an_address_are_refused(name, address, tmp_path):
    link = '{"type": "FeatureCollection", "features": [], "crs": {"type": "link", "properties": {"href": "HERE"}}}'
    layer = (
        '<OGRVRTDataSource><OGRVRTLayer name="a"><SrcDataSource>HERE</SrcDataSource></OGRVRTLayer></OGRVRTDataSource>'
    )
    for text in (link, layer):
        (tmp_path / name).write_text(text.replace("HERE", address))
        with pytest.raises(InputError):
            read_layer(str(tmp_path / name))


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.jp2", "a.dat"])
@pytest.mark.parametrize("suffix", [".msk", ".ovr", ".aux.xml"])
def test_files_beside_an_image_are_not_followed(suffix, name, address, write):
    path = write(np.ones((8, 8), np.uint16), name, driver="ENVI" if name == "a.dat" else None)
    Path(f"{path}{suffix}").write_text((PAM if suffix == ".aux.xml" else VRT).format(address))
    for window in (None, (0, 0, 4, 4)):
        with suppress(InputError):
            read_record({"file_name": path, "window": window})
    with suppress(InputError):
        read_place(path)


def test_overviews_named_inside_a_tiff_are_not_followed(address, write):
    path = write(np.ones((8, 8), np.uint16))
    with rasterio.open(path, "r+") as file:
        file.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=address)
    with pytest.raises(InputError, match="names another file"):
        read_image(path)

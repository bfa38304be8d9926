"""Reading, resuming and failing."""

import json
import logging
import shutil
import signal
import subprocess
import sys

import numpy as np
import pyproj
import pytest
import shapely
from PIL import Image
from pycocotools import mask as coco_mask
from rasterio.control import GroundControlPoint
from rasterio.transform import Affine

from helpers import ROOT
from mcsam_d2.errors import InputError
from mcsam_d2.imagery.read import read_image
from mcsam_d2.imagery.sizing import Sizing
from mcsam_d2.inference.detections import Found
from mcsam_d2.scenes.journal import open_journal
from mcsam_d2.scenes.run import Prediction
from painted import NORTH_UP, UTM, Perfect, on_map, paint, predicted, read_polygons, same, write_polygons, write_scene

BOXES = [(5, 5, 25, 15), (50, 40, 150, 70), (160, 100, 190, 118)]
SHAPES = on_map([shapely.box(*box) for box in BOXES])


@pytest.fixture
def scene(tmp_path):
    return write_scene(tmp_path / "scene.tif", paint((120, 200), BOXES))


@pytest.mark.parametrize("size_hw", [(300, 1100), (100, 100)])
def test_objects_in_the_corners_are_found(size_hw, tmp_path):
    boxes = [(x, y, x + 9, y + 9) for y in (0, size_hw[0] - 9) for x in (0, size_hw[1] - 9)]
    found = predicted(write_scene(tmp_path / "a.tif", paint(size_hw, boxes)), tmp_path / "out.gpkg", tile=256)
    assert same(found, on_map([shapely.box(*box) for box in boxes]))


def test_every_tile_has_the_whole_scenes_stretch(tmp_path):
    values = np.random.default_rng(0).integers(1, 300, (400, 400)) + np.arange(400) * 9
    scene, model, tiles = write_scene(tmp_path / "a.tif", values.astype(np.uint16)), Perfect(), []
    model.find = lambda pixels, *_: tiles.append(pixels) or Found.of([])
    predicted(scene, tmp_path / "out.gpkg", model, tile=220, overlap=40)
    whole = read_image(scene)
    assert np.array_equal(tiles, [whole[y : y + 220, x : x + 220] for y in (0, 180) for x in (0, 180)])


@pytest.mark.parametrize(
    ("fill", "dtype", "nodata"),
    [
        (0, "uint16", 0),
        (0, "uint8", None),
        (65535, "uint16", 65535),
        (65535, "uint16", None),
        (np.nan, "f4", None),
        ("alpha", "uint8", None),
    ],
)
def test_nothing_is_found_where_there_is_no_data(fill, dtype, nodata, tmp_path):
    values = np.random.default_rng(0).integers(20, 200, (64, 256, 2 if fill == "alpha" else 1)).astype(dtype)
    values[:, 128:, -1] = 0 if fill == "alpha" else fill
    scene = write_scene(tmp_path / "a.tif", values, nodata=nodata, **{"alpha": "yes"} if fill == "alpha" else {})
    model, calls = Perfect(), []

    def everywhere(pixels, *_):
        calls.append(pixels)
        return Found.of([(0.9, 0, np.ones((4, 4), bool), x, 9) for x in range(0, pixels.shape[1] - 4, 6)])

    model.find = everywhere
    found = predicted(scene, tmp_path / "out.gpkg", model, tile=64, overlap=16)
    assert len(calls) == 3  # Of five tiles.
    assert 115 < max((~NORTH_UP @ feature["shape"].bounds[:2])[0] for feature in found) < 130


def test_an_area_in_another_crs_limits_the_tiles_and_keeps_objects_whole(scene, tmp_path):
    to_degrees = pyproj.Transformer.from_crs(UTM, 4326, always_xy=True).transform
    [east, far] = on_map([shapely.box(90, 0, 170, 120), shapely.box(9000, 0, 9100, 50)])
    area = write_polygons(
        tmp_path / "sea.geojson", [shapely.transform(east, to_degrees, interleaved=False)], "EPSG:4326"
    )
    model = Perfect()
    assert same(predicted(scene, tmp_path / "out.gpkg", model, area=area, tile=120, overlap=40), SHAPES[1:2])
    predicted(scene, tmp_path / "out.gpkg", model := Perfect(), area=area, tile=44, overlap=4)
    assert len(model.seen) == 3 * 3
    world = write_polygons(tmp_path / "world.gpkg", [shapely.box(-180, -90, 180, 90)], "EPSG:4326")
    assert same(predicted(scene, tmp_path / "out.gpkg", area=world), SHAPES)
    with pytest.raises(InputError, match=r"far\.gpkg misses .*scene\.tif"):
        predicted(scene, tmp_path / "out.gpkg", area=write_polygons(tmp_path / "far.gpkg", [far]))
    with pytest.raises(InputError, match="is an input"):
        predicted(scene, world, area=world)


def test_a_projected_area_round_the_world_or_a_pole(scene, tmp_path):
    to_mercator = pyproj.Transformer.from_crs(UTM, 3857, always_xy=True).transform
    island = shapely.transform(SHAPES[0].buffer(9), to_mercator, interleaved=False)
    ocean = shapely.box(-20_037_508, -1e7, 20_037_508, 1e7).difference(island)
    area = write_polygons(tmp_path / "ocean.gpkg", [ocean], "EPSG:3857")
    assert same(predicted(scene, tmp_path / "out.gpkg", area=area), SHAPES[1:])
    polar = write_scene(tmp_path / "a.tif", paint((120, 200), BOXES), Affine(9, 0, -400, 0, -9, 200), "EPSG:3031")
    for crs, bounds in {"EPSG:3976": (-2e6, -2e6, 2e6, 2e6), "EPSG:4326": (-180, -90, 180, -60)}.items():
        area = write_polygons(tmp_path / f"{crs[5:]}.gpkg", [shapely.box(*bounds)], crs)
        assert len(predicted(polar, tmp_path / "out.gpkg", area=area)) == 3


def test_faulty_georeferencing_stops_only_what_needs_it(tmp_path):
    points = [GroundControlPoint(0, 0, 3, 50), GroundControlPoint(9, 9, 4, 49)]
    scene = write_scene(tmp_path / "a.tif", paint((120, 200), BOXES), None, "EPSG:4326", gcps=points)
    assert Prediction(scene, tmp_path / "out.json").run(Perfect()) == 3
    with pytest.raises(InputError, match="lie on one line"):
        Prediction(scene, tmp_path / "out.gpkg")


@pytest.mark.parametrize(
    ("sizing", "options", "seen"),
    [
        (Sizing(0, 1.5), {}, ((120, 200), (180, 300))),
        (Sizing(0, 1.5, resolution_m=(1.0004, 4.0016)), {}, ((120, 200), (90, 600))),
        (Sizing(256, 0, 100), {}, ((120, 200), (154, 256))),  # Near its training images' size, so taken whole.
        (Sizing(128, 0, 64), {"overlap": 8}, ((64, 56), (128, 112))),
    ],
)
def test_the_model_sees_objects_at_the_size_that_it_learned(sizing, options, seen, scene, tmp_path):
    assert same(predicted(scene, tmp_path / "out.gpkg", model := Perfect(sizing=sizing), **options), SHAPES)
    assert set(model.seen) == {seen}


def test_a_resolution_far_from_the_models_needs_a_scale(scene, tmp_path):
    with pytest.raises(InputError, match=r"pixels of 2 m.* learned on 0\.4 m.*--scale; 5 keeps"):
        predicted(scene, tmp_path / "out.gpkg", Perfect(sizing=Sizing(0, 1, resolution_m=(0.4, 0.4))))
    assert [path.name for path in tmp_path.iterdir()] == ["scene.tif"]


def test_a_mosaic_gives_objects_whole_across_its_sources(tmp_path):
    values, sources = paint((120, 200), BOXES), ""
    for x in (0, 100):
        write_scene(tmp_path / f"{x}.tif", values[:, x : x + 100], NORTH_UP @ Affine.translation(x, 0))
        sources += f"""<ComplexSource><SourceFilename relativeToVRT="1">{x}.tif</SourceFilename>
        <SourceBand>1</SourceBand>
        <SrcRect xOff="0" yOff="0" xSize="100" ySize="120"/><DstRect xOff="{x}" yOff="0" xSize="100" ySize="120"/>
        </ComplexSource>"""
    text = f"""<VRTDataset rasterXSize="200" rasterYSize="120"><SRS>{UTM}</SRS><Metadata><MDI key="a">b</MDI></Metadata>
    <GeoTransform>500000, 2, 0, 5000000, 0, -2</GeoTransform>
    <VRTRasterBand dataType="Byte" band="1">{sources}</VRTRasterBand></VRTDataset>"""
    (tmp_path / "all.vrt").write_text(text)
    assert same(predicted(tmp_path / "*.vrt", tmp_path / "out.gpkg", tile=64), SHAPES)
    band = text[text.index("<VRTRasterBand") : text.index("</VRTDataset>")]
    more = band.replace('band="1"', 'band="2"').replace("Byte", "UInt16") + band.replace('band="1"', 'band="3"')
    (tmp_path / "mixed.vrt").write_text(text.replace(band, band + more))
    with pytest.raises(InputError, match="mix uint16 and uint8"):
        predicted(tmp_path / "mixed.vrt", tmp_path / "out.gpkg")
    (tmp_path / "0.tif.msk").touch()
    with pytest.raises(InputError, match=r"mask in a \.msk"):
        predicted(shutil.copy(tmp_path / "all.vrt", tmp_path / "masked.vrt"), tmp_path / "out.gpkg")
    (tmp_path / "100.tif").unlink()
    with pytest.raises(InputError, match=r"all\.vrt .*100\.tif"):
        predicted(tmp_path / "all.vrt", tmp_path / "out.gpkg")


def test_coco_results_and_pictures_of_a_tiled_scene(scene, tmp_path):
    Prediction(scene, tmp_path / "out.json", tile=64).run(Perfect())
    masks = [coco_mask.decode(entry["segmentation"]) for entry in json.loads((tmp_path / "out.json").read_text())]
    assert len(masks) == 3
    assert np.array_equal(sum(masks), paint((120, 200), BOXES) > 1)
    for name, tile in (("tiled.png", 64), ("whole.png", None)):
        Prediction(scene, tmp_path / name, tile=tile).run(Perfect())
    assert (tmp_path / "tiled.png").read_bytes() == (tmp_path / "whole.png").read_bytes()


def test_the_preview_shows_the_scene_shrunk_and_never_replaces_a_users_file(tmp_path):
    values = paint((300, 3300), [(3000, 60, 3090, 150)])
    values[:, :1500] = 90
    scene, preview = write_scene(tmp_path / "a.tif", values), tmp_path / "out.gpkg.png"
    Prediction(scene, tmp_path / "out.gpkg").run(Perfect(least=100))
    picture = np.array(Image.open(preview)).astype(int)
    assert picture.shape[1] == 1100
    assert np.abs(picture[:100, :490] - 90).max() <= 2
    ys, xs = np.nonzero(np.ptp(picture[:100], axis=2) > 20)
    assert (xs.min(), ys.min(), xs.max(), ys.max()) == (1000, 20, 1029, 49)
    Image.new("L", (4, 4)).save(preview)
    with pytest.raises(InputError, match=r"exists: .*out\.gpkg\.png"):
        (tmp_path / "out.gpkg").unlink()
        Prediction(scene, tmp_path / "out.gpkg")


KILLED = """
import os, signal, sys
from painted import Perfect, Prediction
class Dying(Perfect):
    def find(self, *arguments):
        if len(self.seen) == 5:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().find(*arguments)
Prediction(*sys.argv[1:], tile=64, overwrite=True).run(Dying())
"""


def test_a_killed_run_continues_and_leaves_the_old_output_until_it_ends(scene, tmp_path):
    output, journal = tmp_path / "out.gpkg", tmp_path / "out.gpkg.unfinished"
    expected = predicted(scene, tmp_path / "unbroken.gpkg", unbroken := Perfect(), tile=64, preview=True)

    def kill():
        ended = subprocess.run([sys.executable, "-c", KILLED, scene, output], cwd=ROOT / "tests", check=False)
        assert ended.returncode == -signal.SIGKILL

    output.write_text("mine")
    kill()
    assert output.read_text() == "mine"
    assert predicted(scene, output, model := Perfect(), tile=64, preview=True) == expected
    assert len(model.seen) == len(unbroken.seen) - 5
    assert (tmp_path / "out.gpkg.png").read_bytes() == (tmp_path / "unbroken.gpkg.png").read_bytes()
    assert [path.name for path in tmp_path.glob("*out.gpkg?*")] == ["out.gpkg.png"]
    kill()
    assert journal.exists()
    write_scene(scene, paint((120, 200), BOXES[1:]))
    assert same(predicted(scene, output, tile=64, preview=True), SHAPES[1:])


def test_two_runs_do_not_share_an_output_and_one_that_appears_is_not_replaced(scene, tmp_path):
    with open_journal(tmp_path / "out.gpkg.unfinished"), pytest.raises(InputError, match="Another run"):
        predicted(scene, tmp_path / "out.gpkg")
    prediction = Prediction(scene, tmp_path / "out.gpkg")
    (tmp_path / "out.gpkg").write_text("mine")
    with pytest.raises(InputError, match="Pass --overwrite"):
        prediction.run(Perfect())
    assert (tmp_path / "out.gpkg").read_text() == "mine"


def test_a_scene_that_breaks_off_loses_nothing_else_and_leaves_no_part(scene, tmp_path, caplog):
    broken = write_scene(tmp_path / "broken.tif", paint((600, 200), BOXES))
    broken.write_bytes(broken.read_bytes()[:-30_000])
    with caplog.at_level(logging.WARNING), pytest.raises(InputError, match=r"1 of 2 images failed.*broken\.tif"):
        predicted(tmp_path, tmp_path / "out.gpkg", tile=64)
    assert same(read_polygons(tmp_path / "out.gpkg"), SHAPES)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tile": 0}, "--tile is 0"),
        ({"tile": 64, "overlap": 33}, "half of a tile"),
        ({"overlap": 1}, "from 2 px"),
        ({"simplify": float("nan")}, "--simplify is nan"),
    ],
)
def test_bad_options(options, message, scene, tmp_path):
    with pytest.raises(InputError, match=message):
        Prediction(scene, tmp_path / "out.gpkg", **options)

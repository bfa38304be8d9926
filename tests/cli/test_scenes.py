"""An analyst's way: check, train, evaluate and predict on a GeoTIFF with polygons."""

import json
import shlex
import shutil

import pytest
import rasterio
import shapely
import torch

from helpers import mcsam, small_options
from mcsam_d2 import InputError, load
from mcsam_d2.inference.model_file import ModelFile
from mcsam_d2.synthetic import write_geotiff
from painted import read_polygons, same, write_scene


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    scene = tmp_path_factory.mktemp("my scene") / "sea.tif"
    return [scene, "--labels", write_geotiff(scene, cells=2, seed=1), "--area", "all"]


@pytest.fixture(scope="module")
def trained(data, sam_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "run"
    return folder, mcsam(
        "train",
        *data,
        "--output",
        folder,
        "--scale",
        0.5,
        *small_options("proposed", sam_file, SOLVER__MAX_ITER=60, SEED=0),
    )


def test_check_counts_whole_objects(data):
    census = json.loads(mcsam("check", *data, "--json"))
    assert (census["images"], census["classes"], census["problems"]) == (1, {"ship": len(read_polygons(data[2]))}, [])
    assert "No area is given" in json.loads(mcsam("check", *data[:3], "--json"))["problems"][0]


def test_the_printed_command_repeats_the_score_on_ground_that_training_did_not_have(trained):
    folder, printed = trained
    command = shlex.split(printed.partition("Score again:")[2].partition("\n")[0])
    scores = json.loads((folder / "inference/held_out/scores.json").read_text())
    assert json.loads(mcsam(*command[1:], "MODEL.PRECISION", "fp32", "--json")) == scores
    assert scores["detections"] > 0
    [taught], [held_out] = (read_polygons(folder / name) for name in ("training_area.gpkg", "held_out.gpkg"))
    assert shapely.intersection(taught["shape"], held_out["shape"]).area < 1e-3
    assert taught["shape"].area + held_out["shape"].area == pytest.approx((512 * 5) ** 2)


def test_a_resumed_run_keeps_its_ground(trained, data, tmp_path):
    folder = shutil.copytree(trained[0], tmp_path / "run")
    before = read_polygons(folder / "training_area.gpkg")
    printed = mcsam("train", *data, "--output", folder, "--resume", "SOLVER.MAX_ITER", 61)
    assert printed.splitlines()[:2] == trained[1].splitlines()[:2]
    assert same(read_polygons(folder / "training_area.gpkg"), [before[0]["shape"]], 0.001)
    with pytest.raises(SystemExit, match="trains on"):
        mcsam("train", *data[:3], "--output", folder, "--resume")


def test_a_run_on_an_inferred_area_resumes_exactly(data, sam_file, tmp_path):
    options = ["--output", tmp_path, *small_options("proposed", sam_file, SOLVER__CHECKPOINT_PERIOD=2)]
    mcsam("train", *data[:3], *options)
    unbroken = ModelFile.read(tmp_path / "model_final.pth").tensors
    for name in ("model.safetensors", "model_final.pth"):
        (tmp_path / name).unlink()
    mcsam("train", *data[:3], "--resume", *options)
    assert all(map(torch.equal, unbroken.values(), ModelFile.read(tmp_path / "model_final.pth").tensors.values()))


def test_validation_ground_of_the_users_choice(trained, data, sam_file, tmp_path):
    flags = ["--val-area", trained[0] / "held_out.gpkg", "--output", tmp_path / "run", "--scale", 1]
    printed = mcsam("train", *data, *flags, *small_options("proposed", sam_file, SOLVER__MAX_ITER=1))
    assert printed.splitlines()[:2] == trained[1].splitlines()[:2]


def test_the_model_keeps_its_ground_resolution(trained, data, sam_file, tmp_path):
    assert ModelFile.read(trained[0] / "model.safetensors").settings["INPUT.GROUND_RESOLUTION"] == [5.00198] * 2
    flags = ["--model", trained[0], "--threshold", 0, "--opts", "MODEL.SAM.WEIGHTS", sam_file]
    with rasterio.open(data[0]) as source:
        values, transform = source.read([1])[0], source.transform
    fine = write_scene(tmp_path / "a.tif", values.repeat(2, 0).repeat(2, 1), transform @ transform.scale(0.5))
    best = []
    for scene in (data[0], fine):
        mcsam("predict", scene, "--output", tmp_path / "out.gpkg", "--overwrite", *flags)
        best.append(read_polygons(tmp_path / "out.gpkg")[0])
    assert best[0]["shape"].centroid.distance(best[1]["shape"].centroid) < 5
    assert best[0]["score"] == pytest.approx(best[1]["score"], abs=0.02)
    model = load(trained[0], settings={"MODEL.SAM.WEIGHTS": sam_file})
    assert model.predict(fine, 0).scores[0] == pytest.approx(best[1]["score"], abs=1e-5)
    coarse = write_scene(tmp_path / "b.tif", values, transform @ transform.scale(5))
    with pytest.raises(InputError, match="give --scale"):
        model.predict(coarse)
    mcsam("predict", coarse, "--output", tmp_path / "b.gpkg", "--scale", 1, *flags)
    assert read_polygons(tmp_path / "b.gpkg")
    assert (tmp_path / "b.gpkg.png").exists()


def test_flags_that_lack_their_partner(data, tmp_path):
    cases = {"Give its polygons as --labels": data[:1], "Name their raster": data[2:3]}
    cases["goes with"] = [data[0], "--area", "all"]
    for message, arguments in cases.items():
        with pytest.raises(SystemExit, match=message):
            mcsam("check", *arguments)
    own = shutil.copy(data[2], tmp_path / "predictions.gpkg")
    with pytest.raises(SystemExit, match="would replace"):
        mcsam("evaluate", data[0], "--labels", own, "--model", "sar-ships", "--output", tmp_path)

"""The pixel settings from the command line to training, into the model file, and out of it again."""

import json
import sys

import numpy as np
import pytest
import rasterio
import safetensors.torch
from PIL import Image

from helpers import CONFIGS, small_config, write_coco
from mcsam_d2.cli import common, demo
from mcsam_d2.data.loader import batches
from mcsam_d2.engine.run import prepare_training
from mcsam_d2.engine.settings import load_config
from mcsam_d2.errors import InputError
from mcsam_d2.imagery.read import read_image
from mcsam_d2.imagery.settings import PixelSettings
from mcsam_d2.inference.model_file import HEADER_KEY, header, own_tensors, save_model

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
CONFIG = str(CONFIGS["learned"])
SETTINGS = PixelSettings((5, 4, 1), True, (7,))


def labelled(folder, name="labels"):
    """One image of five 16-bit bands."""
    file = write_coco(folder, [[(1, (10, 20, 50, 32))]], name=name)
    with rasterio.open(folder / f"{name}0.png", "w", "GTiff", 96, 96, 5, dtype="uint16") as image:
        image.write(np.random.default_rng(0).integers(1, 2000, (5, 96, 96), np.uint16))
    return file


def prepare(sam_file, folder, **changes):
    keys = {"INPUT__BANDS": "5,4,1", "INPUT__DECIBELS": True, "INPUT__NODATA": 7, "INPUT__RANDOM_FLIP": "none"}
    keys |= {"DATASETS__TRAIN": labelled(folder), "DATASETS__TEST": "()", "OUTPUT_DIR": folder / "out", **changes}
    return prepare_training(small_config("learned", sam_file, **keys, INPUT__LIGHT_JITTER=0), None, False)


@pytest.fixture(scope="module")
def run(sam_file, tmp_path_factory):
    return prepare(sam_file, tmp_path_factory.mktemp("bands"))


def test_training_sees_the_chosen_pixels(run):
    image = next(batches(run.cfg, run.records, 0))[0]["image"]
    assert np.array_equal(image.permute(1, 2, 0), read_image(run.records[0]["file_name"], SETTINGS))


def test_the_settings_travel_in_the_model_file_to_the_demo(run, sam_file, tmp_path, monkeypatch):
    save_model(run.model, run.cfg, tmp_path / "a.safetensors")
    weights, image = ["MODEL.WEIGHTS", str(tmp_path / "a.safetensors")], run.records[0]["file_name"]
    assert PixelSettings.from_config(load_config(CONFIG, weights)[0]) == SETTINGS
    flags = ["--config-file", CONFIG, "--input", image, "--output", str(tmp_path)]
    options = ["--confidence-threshold", "1", "--opts", *weights, "MODEL.SAM.WEIGHTS", str(sam_file)]
    monkeypatch.setattr(common, "_LOGGERS", ())
    monkeypatch.setattr(sys, "argv", ["demo.py", *flags, *options])
    demo.main()
    assert np.array_equal(np.array(Image.open(tmp_path / "labels0.png"))[::8, ::8], read_image(image, SETTINGS))


def test_a_file_of_version_1_opens_with_the_defaults(run, tmp_path):
    fields = json.loads(header(run.model, run.cfg)[HEADER_KEY])
    for key in ("BANDS", "DECIBELS", "NODATA"):
        del fields["settings"][f"INPUT.{key}"]
    notes = {HEADER_KEY: json.dumps(fields | {"format_version": 1})}
    safetensors.torch.save_file(own_tensors(run.model), tmp_path / "a.safetensors", notes)
    (tmp_path / "a.yaml").write_text(f"_BASE_: {CONFIG}\nINPUT:\n  DECIBELS: True\n")
    cfg, _ = load_config(str(tmp_path / "a.yaml"), ["MODEL.WEIGHTS", str(tmp_path / "a.safetensors")])
    assert PixelSettings.from_config(cfg) == PixelSettings()


@pytest.mark.parametrize("pair", ["BANDS 0,1,2", "BANDS 1,2", "BANDS red", "NODATA none", "DECIBELS 10"])
def test_bad_settings_are_named(pair):
    with pytest.raises(InputError, match=f"INPUT.{pair.split()[0]}"):
        load_config(CONFIG, f"INPUT.{pair}".split())


def test_training_checks_the_bands_and_the_test_images_first(sam_file, tmp_path, caplog):
    with pytest.raises(InputError, match=r"labels0\.png has 5 bands, and band 6"):
        prepare(sam_file, tmp_path, INPUT__BANDS=6)
    prepare(sam_file, tmp_path, DATASETS__TEST=labelled(tmp_path, "val"))
    assert "identical to images of" in caplog.text

"""The models in the package."""

import pytest
import torch

from helpers import run_script, small_config
from mcsam_d2 import models
from mcsam_d2.engine.locate import find_config, find_model
from mcsam_d2.engine.run import restore_model
from mcsam_d2.engine.settings import load_config
from mcsam_d2.inference.model_file import ModelFile, own_tensors, save_model
from mcsam_d2.inference.stored_settings import settings_of
from mcsam_d2.modeling.pretrained import mismatch
from mcsam_d2.modeling.sam import backbone
from mcsam_d2.modeling.sam.weights import stock_encoder


@pytest.mark.parametrize("name", models.NAMES)
def test_it_is_small_and_fits_the_model_of_its_config(name, monkeypatch):
    stored = ModelFile.read(find_model(name))
    assert stored.path.stat().st_size < 20e6
    assert 0 < stored.threshold < 1
    cfg, _ = load_config(find_config(f"shipped/{name}"), ["MODEL.DEVICE", "cpu"])
    cfg.MODEL.CLASS_NAMES, cfg.MODEL.CLASS_IDS = (stored.settings[f"MODEL.CLASS_{key}"] for key in ("NAMES", "IDS"))
    assert settings_of(cfg).items() >= stored.settings.items()
    monkeypatch.setattr(backbone, "load_encoder", lambda variant, _: stock_encoder(variant))
    assert not mismatch(own_tensors(restore_model(cfg, None)), stored.tensors)


def test_shrinking_halves_a_file_and_keeps_its_header(sam_file, tmp_path):
    cfg = small_config("proposed", sam_file, MODEL__CLASS_NAMES="ship")
    files = tmp_path / "whole.safetensors", tmp_path / "half.safetensors"
    save_model(restore_model(cfg, None), cfg, files[0])
    run_script("tools/shrink_model.py", *files)
    whole, half = map(ModelFile.read, files)
    assert files[1].stat().st_size < 0.6 * files[0].stat().st_size
    assert (half.settings, half.base_fingerprint) == (whole.settings, whole.base_fingerprint)
    torch.testing.assert_close(half.tensors, whole.tensors, check_dtype=False, atol=1e-4, rtol=1e-3)

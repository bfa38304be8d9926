import json
import math
import pickle
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from helpers import CONFIGS, metrics, save_sam, small_config, small_options, write_coco
from mcsam_d2.cli.common import explaining
from mcsam_d2.engine import schedule, trainer
from mcsam_d2.engine.run import prepare_training, restore_model, save_config
from mcsam_d2.engine.settings import load_config
from mcsam_d2.errors import InputError
from mcsam_d2.files import replacing
from mcsam_d2.inference.model_file import ModelFile


@pytest.fixture
def train(sam_file, ships, tmp_path):
    def run(queries="proposed", folder="out", resume=False, **changes):
        changes = {"DATASETS__TRAIN": ships, "DATASETS__TEST": (), "OUTPUT_DIR": tmp_path / folder, **changes}
        prepared = prepare_training(small_config(queries, sam_file, **changes), None, resume)
        (tmp_path / folder).mkdir(exist_ok=True)
        trainer.train(prepared)
        return tmp_path / folder

    return run


@pytest.mark.parametrize(
    ("queries", "changes"),
    [
        ("learned", {"SOLVER__BASE_LR": 1e-3, "MODEL__LOSS__POINTS": 1000}),
        ("proposed", {"INPUT__OBJECT_SIZE": 32, "MODEL__MASK2FORMER__MASK_STRIDE": 2}),
    ],
)
def test_overfits_a_few_images(queries, changes, train, tmp_path):
    images = [[(1, (8, 10, 56, 30)), (2, (60, 50, 88, 84))], [(1, (30, 60, 80, 78))], [(2, (12, 20, 42, 52))]]
    file = write_coco(tmp_path, images, {1: "long", 2: "square"})
    changes = {"SOLVER__MAX_ITER": 250, "SOLVER__WARMUP_FRACTION": 0.1, "INPUT__RANDOM_FLIP": "none", **changes}
    lines = metrics(train(queries, DATASETS__TRAIN=file, DATASETS__TEST=file, **changes))
    assert lines[-1]["total_loss"] < lines[0]["total_loss"] / 2
    assert lines[-1]["segm/AP50"] >= 80
    assert lines[-1]["bbox/AP50"] >= 80


@pytest.mark.parametrize("queries", ["learned", "proposed"])
def test_a_resumed_run_ends_as_an_unbroken_one(queries, train):
    folder = train(queries, SOLVER__CHECKPOINT_PERIOD=2, SEED=-1)
    unbroken = load_file(folder / "model.safetensors")
    for name in ("model.safetensors", "model_final.pth"):
        (folder / name).unlink()
    resumed = load_file(train(queries, resume=True, SEED=-1) / "model.safetensors")
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)


def test_a_used_folder_is_refused_and_a_finished_run_can_be_extended(train):
    folder = train(SOLVER__CHECKPOINT_PERIOD=1, SOLVER__MAX_ITER=6)
    assert sorted(p.stem[6:] for p in folder.glob("*.pth")) == ["0000002", "0000003", "0000004", "final"]
    with pytest.raises(InputError, match="Pass --resume"):
        train()
    with pytest.raises(InputError, match=r"another INPUT\.SCALE"):
        train(resume=True, INPUT__SCALE=0.123)
    with pytest.raises(InputError, match=r"another SOLVER\.OPTIMIZER, SOLVER\.MAX_ITER"):
        train(resume=True, SOLVER__OPTIMIZER="adamw", SOLVER__MAX_ITER=5)
    train(resume=True, SOLVER__MAX_ITER=8)
    assert ModelFile.read(folder / "model_final.pth").training["iteration"] == 7


def test_changed_data_is_refused_and_moved_data_is_not(train, tmp_path):
    (tmp_path / "data").mkdir()
    train(DATASETS__TRAIN=write_coco(tmp_path / "data", [[(1, (8, 10, 56, 30))]]), INPUT__SCALE=1)
    moved = (tmp_path / "data").rename(tmp_path / "moved") / "labels.json"
    train(resume=True, DATASETS__TRAIN=moved, INPUT__SCALE=1, SOLVER__MAX_ITER=5)
    moved.write_text(moved.read_text().replace("56, 10", "50, 10"))
    with pytest.raises(InputError, match="have changed since"):
        train(resume=True, DATASETS__TRAIN=moved, INPUT__SCALE=1, SOLVER__MAX_ITER=6)


def test_the_model_is_the_moving_average_of_the_weights(train):
    folder = train(SOLVER__EMA_DECAY=0.2, SOLVER__CHECKPOINT_PERIOD=1)
    before, after = (ModelFile.read(folder / name) for name in ("model_0000002.pth", "model_final.pth"))
    model, plain = load_file(folder / "model.safetensors"), load_file(train(folder="plain") / "model.safetensors")
    assert len(after.training["live"]) > 50
    for name, live in after.training["live"].items():
        assert torch.equal(live, plain[name])
        torch.testing.assert_close(model[name], 0.2 * before.tensors[name] + 0.8 * live)


def test_a_worse_model_never_replaces_the_best_even_after_a_resume(train, ships, monkeypatch):
    aps, validate = [10, 90, 5, 7, 8], trainer.validate

    def scripted(*arguments):
        scores = validate(*arguments)
        scores[0].aps["segm"]["AP"] = aps.pop(0)
        return scores

    monkeypatch.setattr(trainer, "validate", scripted)
    folder = train(DATASETS__TEST=ships, TEST__EVAL_PERIOD=1, SOLVER__MAX_ITER=3)
    second = ModelFile.read(folder / "model_0000001.pth").tensors
    train(resume=True, DATASETS__TEST=ships, TEST__EVAL_PERIOD=1)
    best = ModelFile.read(folder / "model_best.safetensors")
    assert (best.score, aps) == (90, [])
    torch.testing.assert_close(best.tensors, second, atol=0, rtol=0)
    with pytest.raises(InputError, match="no score compares"):
        train(resume=True, DATASETS__TEST=ships, TEST__EVAL_PERIOD=1, TEST__PROTOCOL="isaid", SOLVER__MAX_ITER=5)


def test_epochs_set_the_length_unless_steps_do(train):
    assert metrics(train("learned", SOLVER__MAX_ITER=0, SOLVER__EPOCHS=1.5))[-1]["iteration"] == 3


def test_minutes_set_the_length_and_a_resumed_run_has_only_the_rest(train, monkeypatch):
    now, rates, take_step = [0], [], trainer.take_step

    def ten_seconds(model, optimizer, batch, cfg):
        now[0] += 10
        rates.append(optimizer.param_groups[0]["lr"] / cfg.SOLVER.BASE_LR)
        return take_step(model, optimizer, batch, cfg)

    monkeypatch.setattr(schedule, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(trainer, "take_step", ten_seconds)
    options = {"SOLVER__MINUTES": 1, "SOLVER__WARMUP_FRACTION": 0, "SOLVER__CHECKPOINT_PERIOD": 4}
    folder = train(**options)
    for name in ("model.safetensors", "model_final.pth"):
        (folder / name).unlink()
    train(resume=True, **options)
    assert rates == pytest.approx([(1 + math.cos(math.pi * step / 6)) / 2 for step in (0, 1, 2, 3, 4, 5, 4, 5)])


def poison(monkeypatch, steps):
    take_step, count = trainer.take_step, iter(range(100))

    def step(model, optimizer, batch, cfg):
        if next(count) in steps:
            batch[0]["image"] = batch[0]["image"] * math.nan
        return take_step(model, optimizer, batch, cfg)

    monkeypatch.setattr(trainer, "take_step", step)


@pytest.mark.parametrize("queries", ["learned", "proposed"])
def test_one_nan_step_is_skipped(queries, train, monkeypatch, caplog):
    poison(monkeypatch, {1})
    assert all(tensor.isfinite().all() for tensor in load_file(train(queries) / "model.safetensors").values())
    assert "Skipped step 1" in caplog.text


def test_repeated_nan_stops_and_names_the_images(train, monkeypatch):
    poison(monkeypatch, range(1, 100))
    with pytest.raises(InputError, match=r"not finite in 5 steps in a row, last on .*\.png"):
        train(SOLVER__MAX_ITER=20)


def test_a_failed_write_keeps_the_earlier_file(tmp_path):
    (tmp_path / "model").write_bytes(b"good")
    with pytest.raises(OSError, match="full"), replacing(tmp_path / "model") as file:
        file.write(b"half")
        raise OSError("full")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"good"]


@pytest.mark.parametrize("name", ["model.safetensors", "model_final.pth"])
def test_a_cut_file_or_one_with_code_is_refused_by_name(name, train, tmp_path):
    class Code:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    file = train(SOLVER__MAX_ITER=1) / name
    whole = file.read_bytes()
    for content in (b"", whole[:100], whole[: len(whole) // 2], whole[:-30], pickle.dumps(Code(), 2)):
        file.write_bytes(content)
        with pytest.raises(InputError, match=f"{name} is damaged"):
            ModelFile.read(file)
    assert not (tmp_path / "ran").exists()


def test_running_out_of_memory_says_what_to_change():
    with pytest.raises(InputError, match=r"machine has run out of memory.*SOLVER\.IMS_PER_PASS"), explaining():
        torch.empty(1 << 60, dtype=torch.uint8)


def test_a_model_file_loads_whole_or_not_at_all(train, sam_file, tmp_path):
    file = train() / "model.safetensors"

    def load(path, sam=sam_file):
        return restore_model(
            *load_config(str(CONFIGS["proposed"]), small_options("proposed", sam, MODEL__WEIGHTS=path))
        )

    def rewritten(tensors, **header):
        stored = ModelFile.read(file)
        header = {
            "format_version": 1,
            "base_fingerprint": stored.base_fingerprint,
            "settings": stored.settings,
            **header,
        }
        save_file(tensors, tmp_path / "other.safetensors", {"mcsam_d2": json.dumps(header)})
        return tmp_path / "other.safetensors"

    tensors = load_file(file)
    assert not any(".sam." in key for key in tensors)
    with pytest.raises(InputError, match="other SAM weights"):
        load(file, save_sam(tmp_path / "sam.pth", seed=1))
    with pytest.raises(InputError, match=r"missing: pixel_decoder\.level_codes"):
        load(rewritten({key: value for key, value in tensors.items() if key != "pixel_decoder.level_codes"}))
    with pytest.raises(InputError, match="format version 99"):
        load(rewritten(tensors, format_version=99))
    with pytest.raises(InputError, match=r"go in MODEL\.SAM\.WEIGHTS"):
        load(sam_file)
    elsewhere = rewritten(tensors, settings={"MODEL.SAM.WEIGHTS": "elsewhere"})
    assert "MODEL.SAM.WEIGHTS" not in ModelFile.read(elsewhere).settings


def test_a_resumed_run_keeps_the_name_of_its_first_model(sam_file, tmp_path):
    cfg = small_config("proposed", sam_file, OUTPUT_DIR=tmp_path)
    cfg.MODEL.WEIGHTS = "first.safetensors"
    save_config(cfg)
    (tmp_path / "model_final.pth").touch()
    cfg.MODEL.WEIGHTS = ""
    save_config(cfg)
    assert "first.safetensors" in (tmp_path / "config.yaml").read_text().splitlines()[0]

"""`mcsam train`, `mcsam predict` and `load`, on a tiny model that is trained once."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
import pytest
import safetensors.torch
import torch
from pycocotools import mask as coco_mask

from helpers import CONFIGS, call, mcsam, metrics, small_options, write_coco
from mcsam_d2 import InputError, load, models
from mcsam_d2.cli import demo, train_net
from mcsam_d2.engine.settings import load_config
from mcsam_d2.inference.model_file import ModelFile, store_threshold

CLASSES = {7: "long", 90: "square"}


def row(text, name):
    return next(line for line in text.splitlines() if line.startswith(f"{name}:"))[len(name) + 1 :].strip()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    places = np.random.default_rng(0).integers(0, (48, 24, 64, 20), (10, 4)).tolist()
    images = [[(7, (x, y, x + 44, y + 16)), (90, (u, 46 + v, u + 28, 74 + v))] for x, y, u, v in places]
    return write_coco(tmp_path_factory.mktemp("my data"), images, CLASSES)


@pytest.fixture(scope="module")
def sam(sam_file):
    return ["MODEL.SAM.WEIGHTS", str(sam_file), "MODEL.PRECISION", "fp32", "MODEL.DEVICE", "cpu"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, data, sam_file):
    folder = tmp_path_factory.mktemp("runs") / "a run"
    options = small_options("proposed", sam_file, SOLVER__MAX_ITER=50, SOLVER__CHECKPOINT_PERIOD=48)
    return folder, mcsam("train", data, "--output", folder, *options)


@pytest.fixture(scope="module")
def run(trained):
    return trained[0]


@pytest.fixture(scope="module")
def predictor(run, sam):
    return load(run, settings=dict(zip(sam[::2], sam[1::2], strict=True)))


@pytest.fixture
def image(data):
    return data.with_name("labels0.png")


@pytest.fixture
def predict(run, sam):
    return lambda *arguments, model=run: mcsam("predict", *arguments, "--model", model, "--opts", *sam)


def test_training_says_what_it_chose_and_ends_with_a_score_a_threshold_and_pictures(trained, sam):
    run, text = trained
    assert "images: 8" in row(text, "Training")
    assert "images: 2" in row(text, "Validation")
    assert (row(text, "Classes"), row(text, "Machine")) == ("long, square", "cpu, fp32, batch 2")
    assert len(list(run.glob("pictures/*.png"))) == 2
    figures = json.loads(mcsam(*shlex.split(row(text, "Score again"))[1:], *sam, "--json"))
    assert figures["segm"]["AP"] == metrics(run)[-1]["segm/AP"] > 10
    assert f"mask AP {figures['segm']['AP']:.1f}" in row(text, "Score")
    assert ModelFile.read(run / "model.safetensors").threshold == figures["overall"]["best_threshold"]
    assert figures["detections"] > figures["overall"]["found"] + figures["overall"]["false_alarms"]


def test_a_moved_run_resumes_with_its_choices_and_its_split(run, data, ships, tmp_path):
    moved = shutil.copytree(run, tmp_path / "moved", ignore=shutil.ignore_patterns("*.safetensors", "*final.pth"))
    with pytest.raises(SystemExit, match="Pass --resume"):
        mcsam("train", data, "--output", moved)
    with pytest.raises(SystemExit, match=r"trains on .*labels\.json, not"):
        mcsam("train", ships, "--output", moved, "--resume")
    mcsam("train", data, "--output", moved, "--resume", "MODEL.DEVICE", "cpu")
    for name in ("model.safetensors", "held_out.json"):
        assert (moved / name).read_bytes() == (run / name).read_bytes()


def test_train_net_scores_the_same_part_from_the_runs_config(run, sam, tmp_path):
    flags = ["--config-file", run / "config.yaml", "--eval-only"]
    call(train_net.main, *flags, "MODEL.WEIGHTS", run, "OUTPUT_DIR", tmp_path, *sam)
    assert metrics(tmp_path)[-1]["segm/AP"] == metrics(run)[-1]["segm/AP"]


def test_fine_tuning_keeps_known_classes_and_takes_the_rest_from_one_new_image(run, sam, tmp_path):
    boxes = [(1, (0, 0, 20, 20)), (2, (30, 30, 50, 50)), (3, (60, 60, 80, 80))]
    new = write_coco(tmp_path, [boxes], {1: "square", 2: "roof", 3: "pool"})
    flags = ["--from", run, "--minutes", 1e-6, "--bands", 1, "SOLVER.BASE_LR", 0, "INPUT.OBJECT_SIZE", 30]
    text = mcsam("train", new, "--output", tmp_path / "out", *flags, *sam)
    assert "training images themselves" in row(text, "Score")
    assert "final scoring come on top" in row(text, "Length")
    before, after = (ModelFile.read(folder / "model.safetensors") for folder in (run, tmp_path / "out"))
    keys = ("MODEL.CLASS_NAMES", "MODEL.CLASS_IDS", "INPUT.SCALE", "INPUT.BANDS")
    assert [after.settings[key] for key in keys] == [["square", "roof", "pool"], [1, 2, 3], 1.5, [1]]
    for key, tensor in before.tensors.items():
        if tensor.shape != after.tensors[key].shape:
            assert torch.equal(after.tensors[key][0], tensor[1])
            assert not torch.equal(after.tensors[key][1], tensor[0])
        elif key != "trained_scale":
            assert torch.equal(after.tensors[key], tensor)
    assert load_config(str(tmp_path / "out/config.yaml"), [], trained=True)[1].path == after.path


def test_learned_queries_keep_no_object_and_run_under_any_config(data, ships, sam, sam_file, image, tmp_path):
    options = small_options("learned", sam_file, SOLVER__MAX_ITER=1)
    mcsam("train", data, "--output", tmp_path / "a", "--config", "mcsam/ssdd", *options)
    flags = ["--from", tmp_path / "a", "SOLVER.MAX_ITER", 1, "SOLVER.BASE_LR", 0]
    mcsam("train", ships, "--output", tmp_path / "b", *flags, *sam)
    a, b = (ModelFile.read(tmp_path / n / "model.safetensors").tensors["queries.decoder.classify.weight"] for n in "ab")
    assert (len(a), len(b)) == (3, 2)
    assert torch.equal(a[-1], b[-1])
    flags = ["--config-file", CONFIGS["proposed"], "--input", image, "--output", tmp_path / "pictures"]
    call(demo.main, *flags, "--opts", "MODEL.WEIGHTS", tmp_path / "a", *sam)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--minutes", "nan"], "positive number"),
        (["--config", "quick"], "no config quick.*fast"),
        (["--from", "sar-ship"], "does not exist.*sar-ships"),
        (["--scale", 0], "above 0"),
        (["--val", "absent.json"], "do not exist"),
        (["OUTPUT_DIR", "x"], "Use --output"),
        (["more.json"], "Give one DATA"),
    ],
)
def test_bad_input_stops_training_before_anything_is_written(flags, message, data, tmp_path):
    with pytest.raises(SystemExit, match=message):
        mcsam("train", data, "--output", tmp_path / "out", *flags)
    assert not (tmp_path / "out").exists()


def test_ctrl_c_says_how_to_go_on(data, tmp_path, capsys):
    with patch("mcsam_d2.engine.plan.plan_training", side_effect=KeyboardInterrupt), pytest.raises(SystemExit) as end:
        mcsam("train", data, "--output", tmp_path)
    assert end.value.code == 130
    assert "--resume" in capsys.readouterr().err


def test_a_run_never_takes_its_datas_folder_or_replaces_a_users_config(data, tmp_path):
    with pytest.raises(SystemExit, match="is part of"):
        mcsam("train", data.parent, "--output", data.parent)
    (tmp_path / "config.yaml").touch()
    with pytest.raises(SystemExit, match="would replace"):
        mcsam("train", data, "--output", tmp_path)


def test_coco_results_name_files_and_classes_and_score_as_the_model_does(predict, run, data, sam, tmp_path):
    predict(data.parent, "--output", tmp_path / "new/all.json", "--threshold", 0)
    results = json.loads((tmp_path / "new/all.json").read_text())
    assert {(entry["category_id"], entry["category_name"]) for entry in results} == set(CLASSES.items())
    assert {Path(entry["file_name"]) for entry in results} == set(data.parent.glob("*.png"))
    from_file = mcsam("evaluate", data, "--predictions", tmp_path / "new/all.json", "--json")
    assert from_file == mcsam("evaluate", data, "--model", run, "--json", *sam)
    predict(data.parent, "--output", tmp_path / "some.json")
    threshold = np.float32(ModelFile.read(run / "model.safetensors").threshold)
    assert json.loads((tmp_path / "some.json").read_text()) == [e for e in results if e["score"] >= threshold]


def test_outputs_are_replaced_only_when_asked_and_inputs_never(predict, image, tmp_path):
    own = Path(shutil.copy(image, tmp_path / "a.png"))
    for output, file in {"b.png": "b.png", "b.json": "b.json", "out": "out/a.png"}.items():
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text("mine")
        with pytest.raises(SystemExit, match="Pass --overwrite"):
            predict(own, "--output", tmp_path / output)
        assert (tmp_path / file).read_text() == "mine"
        predict(own, "--output", tmp_path / output, "--overwrite")
        assert (tmp_path / file).read_bytes() != b"mine"
    predict(tmp_path / "?.png", "--output", tmp_path / "again")
    assert [path.name for path in (tmp_path / "again").iterdir()] == ["a.png"]  # b.png is a picture of ours.
    (tmp_path / "link.png").symlink_to(own)
    with pytest.raises(SystemExit, match="is an input"):
        predict(tmp_path / "link.png", "--output", own, "--overwrite")


def test_a_bad_image_does_not_lose_the_others(predict, image, tmp_path):
    (tmp_path / "empty.png").touch()
    (tmp_path / "cut.png").write_bytes(image.read_bytes()[:-60])
    for output in ("found.json", "pictures"):
        with pytest.raises(SystemExit, match="2 of 3 images failed"):
            predict(tmp_path, image, "--output", tmp_path / output, "--threshold", 0)
    before = (tmp_path / "found.json").read_text()
    assert {entry["image_id"] for entry in json.loads(before)} == {image.name}
    assert [path.name for path in (tmp_path / "pictures").iterdir()] == [image.name]
    with pytest.raises(SystemExit, match="No image could be used"):
        predict(tmp_path, "--output", tmp_path / "found.json", "--overwrite")
    assert (tmp_path / "found.json").read_text() == before


@pytest.mark.parametrize(
    ("output", "flags", "message"),
    [
        ("a.shp", [], "no output format"),
        ("a.json", ["--square"], "has none"),
        ("a.jpg", [], "no output format"),
        ("a.png", [], "one image, and there are 10"),
        ("a.json", ["--threshold", 50], "from 0 to 1"),
        ("a.json", ["--bands", "4,3,2"], "band 4 is asked for"),
    ],
)
def test_what_cannot_be_predicted_is_refused(output, flags, message, predict, data, tmp_path):
    with pytest.raises(SystemExit, match=message):
        predict(data.parent, "--output", tmp_path / output, *flags)
    assert not list(tmp_path.iterdir())


def test_detections(predictor, image):
    found = predictor.predict(image, threshold=0)
    assert len(found) > len(predictor.predict(image)) == len(found[found.scores >= predictor.threshold])
    assert set(zip(found.class_ids, found.class_names, strict=True)) == set(CLASSES.items())
    for index, entry in enumerate(json.loads(json.dumps(found.to_coco(5)))):
        assert np.array_equal(coco_mask.decode(entry["segmentation"]), found.full_mask(index))
        assert coco_mask.toBbox(entry["segmentation"]).tolist() == entry["bbox"]
        assert found.masks[index].shape == tuple(entry["bbox"][:1:-1])
    assert [len(one) for one in found] == [1] * len(found)
    none = predictor.predict(image, threshold=1)
    assert (none.boxes_xyxy.shape, none.to_coco(), none.counts(), none.class_names) == ((0, 4), [], {}, [])
    assert np.array(found.draw()).shape == np.array(none.draw()).shape
    assert not np.array_equal(found.draw(), none.draw())


def test_an_array_gives_what_its_file_gives(predictor, image, tmp_path):
    deep = cv2.imread(str(image), 0).astype(np.uint16) * 7 + np.random.default_rng(0).integers(99, size=(96, 96))
    cv2.imwrite(str(tmp_path / "a.tif"), deep.astype(np.uint16))
    for file, array in ((tmp_path / "a.tif", deep.astype(np.uint16)), (image, cv2.imread(str(image))[..., ::-1])):
        assert predictor.predict(array, 0).to_coco() == predictor.predict(str(file), 0).to_coco() != []
    for bad, message in ((np.zeros((3, 96, 96)), "bands first"), ([[1]], "is a list"), ("absent.png", "not exist")):
        with pytest.raises(InputError, match=message):
            predictor.predict(bad)


def test_a_shipped_name_in_float16_works_wherever_a_model_is_named(run, predictor, predict, sam, image, data, tmp_path):
    file, settings = tmp_path / "sar-ships.safetensors", dict(zip(sam[::2], sam[1::2], strict=True))
    stored = ModelFile.read(run / "model_final.pth")
    halved = {key: tensor.half() if tensor.dim() > 1 else tensor for key, tensor in stored.tensors.items()}
    safetensors.torch.save_file(halved, file, {"mcsam_d2": torch.load(stored.path)["mcsam_d2"]})
    with patch.object(models, "FOLDER", tmp_path):
        assert load("sar-ships", settings=settings).threshold == 0.5
        store_threshold(file, 0.0)
        torch.testing.assert_close(ModelFile.read(file).tensors, halved, atol=0, rtol=0)
        shipped = load("sar-ships", settings=settings)
        assert shipped.threshold == 0
        assert shipped.predict(image).scores[:2] == pytest.approx(predictor.predict(image, 0).scores[:2], abs=0.02)
        predict(image, "--output", tmp_path / "a.png", "--scale", 1, model="sar-ships")
        mcsam("evaluate", run / "held_out.json", "--model", "sar-ships", *sam)
        mcsam("train", data, "--output", tmp_path / "tuned", "--from", "sar-ships", "SOLVER.MAX_ITER", 1, *sam)
        for config in CONFIGS.values():
            flags = ["--config-file", config, "--input", image, "--output", tmp_path / "pictures"]
            call(demo.main, *flags, "--opts", "MODEL.WEIGHTS", "sar-ships", *sam)


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys; from mcsam_d2 import load; assert not {'numpy', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)

import json
import sys

import cv2
import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from mcsam_d2 import synthetic
from mcsam_d2.synthetic import Ship, make_scene, write_dataset


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Each image with its annotations and their masks, read as a user would."""
    path = write_dataset(tmp_path_factory.mktemp("a folder"), "train", 30)
    coco = COCO(str(path))
    assert [category["name"] for category in coco.cats.values()] == ["ship"]
    assert coco.imgs[1]["file_name"] == "train/0001.png"
    return [
        (
            cv2.imread(str(path.parent / record["file_name"]), cv2.IMREAD_UNCHANGED),
            coco.imgToAnns[image_id],
            [coco.annToMask(annotation) > 0 for annotation in coco.imgToAnns[image_id]],
        )
        for image_id, record in coco.imgs.items()
    ]


def test_images_are_one_band_and_a_few_are_empty(scenes):
    assert {(image.shape, image.dtype.name) for image, _, _ in scenes} == {((256, 256), "uint8")}
    assert 1 <= sum(not masks for _, _, masks in scenes) <= 8


def test_labels_lie_on_bright_hulls_that_do_not_overlap(scenes):
    for image, annotations, masks in scenes:
        assert np.max(sum(masks)) <= 1
        for annotation, mask in zip(annotations, masks, strict=True):
            assert image[mask].mean() > 2 * np.median(image)
            assert annotation["area"] == pytest.approx(mask.sum(), rel=0.12)
            assert annotation["bbox"] == pytest.approx(cv2.boundingRect(mask.astype(np.uint8)), abs=2.5)


@pytest.mark.parametrize("heading_rad", [0.1, 0.8, 2.0, 4.0, 5.5])
def test_pycocotools_raster_matches_the_painted_hull(heading_rad):
    ship = Ship(x_px=40.3, y_px=51.6, length_px=60, beam_px=12, heading_rad=heading_rad)
    raster = coco_mask.decode(coco_mask.frPyObjects([ship.outline_xy().ravel().tolist()], 96, 96))[..., 0] > 0
    painted = ship.mask(96)
    assert (raster & painted).sum() / (raster | painted).sum() > 0.96
    assert np.argwhere(raster).mean(axis=0) == pytest.approx(np.argwhere(painted).mean(axis=0), abs=0.3)


def test_the_seed_decides_the_data(tmp_path):
    def written(folder, seed):
        path = write_dataset(tmp_path / folder, "val", 2, size_px=64, seed=seed)
        return json.loads(path.read_text()), (path.parent / "val/0002.png").read_bytes()

    assert written("a", 1) == written("b", 1) != written("c", 2)


@pytest.mark.parametrize("size_px", [32, 97])
def test_small_scenes_hold_whole_ships(size_px):
    rng = np.random.default_rng(0)
    ships = [ship for _ in range(10) for ship in make_scene(rng, size_px)[1]]
    corners = np.concatenate([ship.outline_xy() for ship in ships])
    assert 0 < corners.min() < corners.max() < size_px


def test_a_tiny_size_is_refused(tmp_path):
    with pytest.raises(ValueError, match="32 or more"):
        write_dataset(tmp_path, "train", 1, size_px=8)


def test_an_unwritable_folder_gives_one_message(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(sys, "argv", ["synthetic", str(tmp_path / "file")])
    with pytest.raises(SystemExit, match="Cannot write to"):
        synthetic.main()

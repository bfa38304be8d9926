import json

import numpy as np
import psutil
import pytest
import torch
from pycocotools import mask as coco_mask

from helpers import small_config, write_coco
from mcsam_d2.data.catalog import classes_with_objects, load_dataset
from mcsam_d2.data.checks import check_dataset
from mcsam_d2.data.loader import batches, scale_for, training_records
from mcsam_d2.data.pieces import IGNORED, Piece
from mcsam_d2.errors import InputError

OBJECTS = [[(1, (10, 20, 50, 32)), (1, (60, 40, 72, 70))], [], [(1, (0, 0, 30, 9))]]


def records_of(file):
    return training_records([load_dataset(str(file))], ["ship"])


@pytest.mark.parametrize(("queries", "scale"), [("learned", 0), ("proposed", 0.6), ("proposed", 1.7)])
def test_masks_stay_on_their_objects(queries, scale, sam_file, tmp_path):
    changes = {"INPUT__SCALE": scale, "INPUT__LIGHT_JITTER": 0, "INPUT__QUARTER_TURNS": True, "SOLVER__MAX_ITER": 30}
    changes |= {"INPUT__ROTATED_SHARE": 0.5, "INPUT__RESTRETCHED_SHARE": 0}
    cfg = small_config(queries, sam_file, **changes, MODEL__PIXEL_MEAN=[0, 0, 0])
    seen = 0
    for batch in batches(cfg, records_of(write_coco(tmp_path, OBJECTS, size_hw=(75, 110))), 0):
        for item in batch:
            white, (height, width) = item["image"][0] / 255, item["image"].shape[1:]
            masks = item["instances"].gt_masks
            painted = torch.zeros(height, width)
            for crop, (x0, y0, x1, y1) in zip(masks.crops, masks.boxes_xyxy.tolist(), strict=True):
                painted[y0:y1, x0:x1] += torch.from_numpy(crop) / 255
            counted = torch.ones(height, width, dtype=torch.bool)
            for x0, y0, x1, y1 in item["ignored_xyxy"].int().tolist():
                counted[max(y0 - 2, 0) : y1 + 2, max(x0 - 2, 0) : x1 + 2] = False
            assert ((painted - white).abs()[counted] > 0.45).sum() <= 2
            assert ((item["instances"].gt_boxes.tensor - masks.boxes_xyxy).abs() <= 3).all()
            seen += len(masks)
    assert seen > 40


def test_an_epoch_shows_every_image_once_and_a_resumed_stream_continues(sam_file, tmp_path):
    cfg, records = small_config("learned", sam_file, SOLVER__IMS_PER_BATCH=3), records_of(write_coco(tmp_path, OBJECTS))
    whole, resumed = list(batches(cfg, records, 0)), list(batches(cfg, records, 2))
    assert all(len({item["file_names"][0] for item in batch}) == 3 for batch in whole)
    torch.testing.assert_close(*([[item["image"] for item in batch] for batch in run] for run in (whole[2:], resumed)))


def test_polygons_and_both_rle_forms_give_equal_targets_and_holes_stay(tmp_path):
    file = write_coco(tmp_path, [[(1, (10, 20, 50, 60))] * 4])
    content = json.loads(file.read_text())
    mask = np.zeros((96, 96), np.uint8, order="F")
    mask[20:60, 10:50] = 1
    edges = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0, append=1))
    content["annotations"][1]["segmentation"] = {"size": [96, 96], "counts": np.diff(edges, prepend=0).tolist()}
    content["annotations"][2]["segmentation"] = {"size": [96, 96], "counts": coco_mask.encode(mask)["counts"].decode()}
    mask[35:45, 25:35] = 0
    content["annotations"][3]["segmentation"] = {"size": [96, 96], "counts": coco_mask.encode(mask)["counts"].decode()}
    file.write_text(json.dumps(content))
    patches = Piece.read(records_of(file)[0]).patches
    assert [(p.x, p.y, p.mask.shape) for p in patches] == [(10, 20, (40, 40))] * 4
    assert [np.count_nonzero(p.mask) for p in patches] == [1600, 1600, 1600, 1500]


def test_slivers_are_ignored_and_an_object_larger_than_the_piece_counts(tmp_path):
    piece = Piece.read(records_of(write_coco(tmp_path, [[(1, (0, 0, 90, 90))]]))[0])
    assert [p.kind for p in piece.cut((85, 0, 96, 20), (20, 11)).patches] == [IGNORED]
    assert [p.kind for p in piece.cut((10, 10, 30, 30), (20, 20)).patches] == [0]


def test_classes_come_from_the_objects_and_are_matched_by_name(tmp_path):
    box = (0, 0, 24, 9)
    first = write_coco(tmp_path, [[(7, box), (90, box)]], {0: "parent", 7: "car", 90: "ship"}, name="a")
    second = write_coco(tmp_path, [[(1, box)]], {1: "ship", 2: "car"}, name="b")
    datasets = [load_dataset(str(file)) for file in (first, second)]
    assert classes_with_objects(datasets) == {"car": 7, "ship": 90}
    records = training_records(datasets, ["car", "ship"])
    assert [[a["category_id"] for a in record["annotations"]] for record in records] == [[0, 1], [1]]
    assert scale_for(records, 48) == 2


def test_checks_name_what_is_wrong(tmp_path, caplog):
    dataset = load_dataset(str(write_coco(tmp_path, OBJECTS)))
    check_dataset(dataset, ["ship"], 1)
    assert "more objects than the model's 1 queries" in caplog.text
    with pytest.raises(InputError, match="has the classes ship, and the model has car"):
        check_dataset(dataset, ["car"], 100)
    dataset.records[2]["width"] = 50
    with pytest.raises(InputError, match=r"labels2\.png is 96 x 96 px, but its labels are for 50 x 96"):
        check_dataset(dataset, ["ship"], 100)


def test_a_thin_object_survives_strong_shrinking(tmp_path):
    file = write_coco(tmp_path, [[(1, (x, 10, x + 1, 80)) for x in range(5, 95, 9)]])
    assert len(Piece.read(records_of(file)[0]).cut((0, 0, 96, 96), (12, 12)).patches) == 10


def test_an_object_with_only_a_box_is_not_taught_as_background(tmp_path):
    file = write_coco(tmp_path, OBJECTS)
    content = json.loads(file.read_text())
    content["annotations"][0] |= {"segmentation": [], "bbox": [10, 20, 40, 12]}
    file.write_text(json.dumps(content))
    first, second = Piece.read(records_of(file)[0]).patches
    assert (first.kind, first.x, first.y, first.mask.shape, second.kind) == (IGNORED, 10, 20, (12, 40), 0)


def test_workers_give_the_same_samples_without_a_file_descriptor_for_each(sam_file, tmp_path):
    cfg, records = (
        small_config("learned", sam_file, SOLVER__IMS_PER_BATCH=64),
        records_of(write_coco(tmp_path, OBJECTS)),
    )
    expected, before = next(batches(cfg, records, 0)), psutil.Process().num_fds()
    cfg.MODEL.DEVICE, cfg.DATALOADER.NUM_WORKERS = "cuda", 1
    found = list(batches(cfg, records, 0))
    assert psutil.Process().num_fds() < before + 20
    torch.testing.assert_close([item["image"] for item in found[0]], [item["image"] for item in expected])


def test_mixup_blends_two_samples_about_evenly_and_keeps_the_objects_of_both(sam_file, tmp_path):
    records = records_of(write_coco(tmp_path, [[(1, (0, 0, 20, 20))], [(1, (60, 60, 90, 90))]]))
    cfg = small_config("learned", sam_file, INPUT__MIXUP_SHARE=1, INPUT__RANDOM_FLIP="none")
    items = [item for batch in batches(cfg, records, 0) for item in batch]
    assert all(len(item["instances"]) == 2 for item in items)
    mixed = [item["image"][0].int() for item in items if len(set(item["file_names"])) == 2]
    assert mixed
    for image in mixed:
        assert 70 < image[10, 10] < 185
        assert abs(image[10, 10] + image[70, 70] - 255) <= 1


def test_mixup_of_unequal_sizes_leaves_the_overhang_alone():
    wide, tall = Piece(np.full((2, 4, 3), 100, np.uint8), []), Piece(np.full((3, 2, 3), 200, np.uint8), [])
    assert wide.blended(tall, 0.75).pixels[..., 0].tolist() == [[125, 125, 100, 100]] * 2 + [[200, 200, 0, 0]]

import json

import pytest
import torch
from detectron2.structures import Boxes, Instances

from helpers import write_coco
from mcsam_d2.data.catalog import load_dataset
from mcsam_d2.evaluation.evaluator import Evaluator

A, B = (10, 10, 40, 30), (50, 50, 60, 90)


def score(file, class_names, found, limit=100):
    """`found` lists each image's (class, box)."""
    dataset = load_dataset(str(file))
    evaluator = Evaluator(dataset, class_names, limit, file.parent / "out")
    evaluator.reset()
    for record, objects in zip(dataset.records, found, strict=True):
        masks = torch.zeros(len(objects), 96, 96, dtype=torch.bool)
        for mask, (_, (x0, y0, x1, y1)) in zip(masks, objects, strict=True):
            mask[y0:y1, x0:x1] = True
        fields = {"pred_classes": torch.tensor([kind for kind, _ in objects]), "scores": torch.ones(len(objects))}
        evaluator.add(
            record, Instances((96, 96), pred_masks=masks, pred_boxes=Boxes([b for _, b in objects]), **fields)
        )
    return evaluator.evaluate()


def test_perfect_predictions_score_100_with_id_0_and_classes_in_another_order(tmp_path):
    file = write_coco(tmp_path, [[(3, A), (90, B)], []], {0: "parent", 3: "ship", 90: "car"})
    results = score(file, ["car", "plane", "ship"], [[(2, A), (0, B), (1, A)], []])
    assert [results[task][key] for task in ("segm", "bbox") for key in ("AP", "AP50", "AP75")] == pytest.approx(
        [100] * 6
    )
    saved = json.loads((tmp_path / "out/coco_instances_results.json").read_text())
    assert [result["category_id"] for result in saved] == [3, 90]


def test_a_loose_outline_passes_at_50_and_not_at_75(tmp_path):
    results = score(write_coco(tmp_path, [[(1, A)]]), ["ship"], [[(0, (10, 10, 30, 30))]])["segm"]
    assert [results[key] for key in ("AP", "AP50", "AP75")] == pytest.approx([40, 100, 0])


def test_no_detections_score_0(tmp_path):
    assert score(write_coco(tmp_path, [[(1, A)]]), ["ship"], [[]])["segm"]["AP"] == 0


def test_the_limit_can_be_raised_for_crowded_images(tmp_path):
    boxes = [(x, y, x + 4, y + 4) for x in range(0, 90, 6) for y in range(0, 60, 6)]
    file, found = write_coco(tmp_path, [[(1, box) for box in boxes]]), [[(0, box) for box in boxes]]
    assert [round(score(file, ["ship"], found, limit)["segm"]["AP"]) for limit in (100, 1000)] == [66, 100]


def test_a_parent_class_of_the_same_name_and_ids_that_are_partly_text(tmp_path):
    file = write_coco(tmp_path, [[(1, A)], [(1, B), ("x", A)]], {0: "ship", 1: "ship", 2: "ship", "x": "car"})
    file.write_text(
        file.read_text().replace('"id": 1, "file', '"id": "P1", "file').replace('"image_id": 1', '"image_id": "P1"')
    )
    assert score(file, ["ship", "car"], [[(0, A)], [(0, B), (1, A)]])["segm"]["AP"] == pytest.approx(100)

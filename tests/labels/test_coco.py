import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from helpers import write_coco
from mcsam_d2.errors import InputError
from mcsam_d2.labels.coco import read_coco
from mcsam_d2.labels.shapes import to_patch, to_rle


@pytest.fixture
def file(tmp_path):
    return write_coco(tmp_path, [[(3, (10, 20, 50, 30))], [], [(7, (0, 0, 5, 5))]], {7: "car", 3: "navire é"})


def edited(file, section, **changes):
    content = json.loads(file.read_text())
    for entry in content[section]:
        entry.update({key: change(entry) for key, change in changes.items()})
    file.write_text(json.dumps(content))
    return file


def test_records_are_complete(file):
    records, classes = read_coco(file)
    assert classes == {3: "navire é", 7: "car"}
    assert [len(record["annotations"]) for record in records] == [1, 0, 1]
    expected = {"bbox": [10, 20, 40, 10], "area": 400, "iscrowd": 0, "category_id": 0}
    assert expected.items() <= records[0]["annotations"][0].items()


@pytest.mark.parametrize(
    "changes",
    [
        {"iscrowd": lambda _: "0"},
        {"image_id": lambda a: str(a["image_id"]), "category_id": lambda a: float(a["category_id"])},
        {"id": lambda _: "same", "area": lambda _: 1e6},
        {"segmentation": lambda a: [*a["segmentation"], [1, 1, 2, 2]]},
    ],
)
def test_untidy_annotations_read_as_clean_ones(file, changes):
    clean = read_coco(file)
    assert read_coco(edited(file, "annotations", **changes)) == clean


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(file, encoding):
    clean = read_coco(file)
    file.write_text(edited(file, "images", file_name=lambda i: f".\\{i['file_name']}").read_text(), encoding)
    assert read_coco(file) == clean


@pytest.mark.parametrize(
    ("section", "changes", "message"),
    [
        ("images", {"id": lambda _: 1}, "several images have the id 1"),
        ("images", {"file_name": lambda _: "absent.png"}, "DATASETS.TRAIN_IMAGES"),
        ("annotations", {"segmentation": lambda _: []}, "boxes and no masks"),
        ("annotations", {"bbox": lambda _: [float("nan"), 0, 5, 5]}, "not four numbers"),
        ("annotations", {"category_id": lambda _: 4}, "category 4"),
        ("annotations", {"segmentation": lambda _: [[0, 0, 5, 5, float("nan"), 9]]}, "far outside"),
        ("annotations", {"segmentation": lambda _: {"size": [9, 9], "counts": [81]}}, "does not fit"),
    ],
)
def test_faults_are_named(file, section, changes, message):
    with pytest.raises(InputError, match=message):
        read_coco(edited(file, section, **changes))


@pytest.mark.parametrize("text", ["", "[]", '{"images": []}', "{"])
def test_other_files_are_refused(file, text):
    file.write_text(text)
    with pytest.raises(InputError, match="not valid COCO JSON"):
        read_coco(file)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.tuples(st.integers(-20, 400), st.integers(-20, 400)), min_size=3, max_size=7))
def test_a_polygon_drawn_in_its_box_equals_one_drawn_in_the_image(eighths):
    polygon = [(np.array(eighths).ravel() / 8).tolist()]
    patch, x, y = to_patch(polygon, 40, 45)
    pasted = np.zeros((40, 45), np.uint8)
    pasted[y : y + patch.shape[0], x : x + patch.shape[1]] = patch // 255
    assert np.count_nonzero(pasted != coco_mask.decode(to_rle(polygon, 40, 45))) <= 1  # A tie may round either way.

"""These run where `$DETECTRON2_DATASETS` holds the data sets."""

from pathlib import Path

import pytest
from detectron2.data import MetadataCatalog

import mcsam_d2.data.builtin  # noqa: F401
from mcsam_d2.data.catalog import classes_with_objects, load_dataset, objects


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("nwpu_train", (520, 3178, 10)),
        ("nwpu_val", (130, 743, 10)),
        ("ssdd_train", (928, 2102, 1)),
        ("ssdd_val", (232, 484, 1)),
    ],
)
def test_every_image_object_and_class_is_read(name, counts):
    if not Path(MetadataCatalog.get(name).json_file).is_file():
        pytest.skip(f"{name} is absent")
    dataset = load_dataset(name)
    found = sum(len(objects(record)) for record in dataset.records)
    assert (len(dataset.records), found, len(classes_with_objects([dataset]))) == counts

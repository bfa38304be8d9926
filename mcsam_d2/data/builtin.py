"""Registers the public data sets, under `$DETECTRON2_DATASETS`."""

import os
from pathlib import Path

from detectron2.data import MetadataCatalog

from mcsam_d2.data.catalog import register_coco


def _register(folder: Path, split: str) -> None:
    name = f"{folder.name.lower()}_{split}"
    remedy = (
        f"The data set {name} needs them, and its images in {folder / 'imgs'}. Set $DETECTRON2_DATASETS to the "
        f"folder that holds {folder.name}/; datasets/README.md says where to get it."
    )
    register_coco(name, folder / "annotations" / f"{folder.name}_instances_{split}.json", folder / "imgs", remedy)
    MetadataCatalog.get(name).built_into_mcsam = True


for _folder in ("SSDD", "NWPU"):
    for _split in ("train", "val"):
        _register(Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser() / _folder, _split)

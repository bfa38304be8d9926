"""A run's held-out part, which `mcsam evaluate` takes and a resumed run leaves out again.

It is a COCO file, or for a survey a GeoPackage of the ground.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from mcsam_d2.data.catalog import Dataset, box_xywh, mask_area
from mcsam_d2.data.surveys.ground import hold_out, save_ground
from mcsam_d2.data.surveys.survey import read_survey
from mcsam_d2.errors import InputError, some
from mcsam_d2.files import replacing

HELD_OUT = "held_out"


def held_out_file(dataset: Dataset) -> str:
    return f"{HELD_OUT}.gpkg" if dataset.survey else f"{HELD_OUT}.json"


def divide(dataset: Dataset, held_out: list[dict]) -> tuple[Dataset, Dataset]:
    """The training and the validation part."""
    keys = {_key(record["file_name"], record["image_id"]) for record in held_out}
    parts: tuple[list[dict], list[dict]] = [], []
    for record in dataset.records:
        parts[_key(record["file_name"], record["image_id"]) in keys].append(record)
    return replace(dataset, records=parts[0]), replace(dataset, name=HELD_OUT, records=parts[1], problems=[])


def divide_as_saved(dataset: Dataset, file: Path) -> tuple[Dataset, Dataset]:
    """A survey's training part is still to be kept off the other's ground."""
    if dataset.survey:
        survey = read_survey(replace(dataset.survey.source, area=str(file)))
        # The saved ground is off by rounding, which would leave slivers for training, and so move its windows.
        again = hold_out(dataset.survey)
        if again and again.ground.symmetric_difference(survey.ground).area < 0.01 * survey.ground.length:
            survey = again
        return dataset, Dataset.of(replace(survey, problems=()), HELD_OUT)
    try:
        images = json.loads(file.read_bytes())["images"]
        held_out = [{"file_name": image["file_name"], "image_id": image["id"]} for image in images]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read the run's split {file} ({error}). Put it back, or start a new run.") from error
    train, val = divide(dataset, held_out)
    if len(val.records) != len(held_out):
        kept = {_key(record["file_name"], record["image_id"]) for record in val.records}
        lost = [key[0] for key in (_key(**record) for record in held_out) if key not in kept]
        raise InputError(
            f"{dataset.name} no longer has {some(lost)} under the ids in {file}. "
            "Put the data back as it was, or start a new run."
        )
    return train, val


def save_held_out(dataset: Dataset, file: Path) -> None:
    if dataset.survey:
        return save_ground(dataset.survey, file)
    images, annotations = [], list[dict[str, Any]]()
    for record in dataset.records:
        place = {key: record[key] for key in ("height", "width", "window") if key in record}
        images.append({"id": record["image_id"], "file_name": str(Path(record["file_name"]).absolute()), **place})
        for annotation in record["annotations"]:
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": record["image_id"],
                    "category_id": dataset.class_ids[annotation["category_id"]],
                    "segmentation": annotation["segmentation"],
                    "bbox": box_xywh(annotation),
                    "area": mask_area(annotation, record),
                    "iscrowd": annotation.get("iscrowd", 0),
                }
            )
    categories = [{"id": key, "name": name} for key, name in zip(dataset.class_ids, dataset.class_names, strict=True)]
    content = {"info": {}, "images": images, "categories": categories, "annotations": annotations}
    with replacing(file) as opened:
        opened.write(json.dumps(content, default=_plain).encode())


def _key(file_name: str, image_id: object) -> tuple[str, str]:
    """Without the folder, so that the data may move."""
    return Path(file_name).name, str(image_id)


def _plain(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value.tolist()

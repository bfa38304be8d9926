"""Checks that run before the first step, so that nothing fails hours later."""

import logging
from concurrent.futures import ThreadPoolExecutor

from mcsam_d2.data.catalog import Dataset, classes_with_objects, objects
from mcsam_d2.errors import InputError, some
from mcsam_d2.imagery.read import read_image

logger = logging.getLogger(__name__)


def check_dataset(dataset: Dataset, class_names: list[str], most_objects: int) -> None:
    """Decode every image, and compare the labels with what the model can find."""
    present = classes_with_objects([dataset])
    unknown = [name for name in present if name not in class_names]
    if present and len(unknown) == len(present):
        raise InputError(
            f"{dataset.name} has the classes {some(present)}, and the model has {some(class_names)}. "
            "Classes are matched by name: check the data set, or rename them."
        )
    if unknown:
        logger.warning("The model does not know %s, which will score 0 on %s.", some(unknown), dataset.name)
    if crowded := [record["file_name"] for record in dataset.records if len(objects(record)) > most_objects]:
        logger.warning(
            "%d images of %s hold more objects than the model's %d queries can find (%s). "
            "Raise MODEL.MASK2FORMER.NUM_QUERIES.",
            *(len(crowded), dataset.name, most_objects, some(crowded, 2)),
        )
    with ThreadPoolExecutor(4) as pool:
        problems = [problem for problem in pool.map(_image_problem, dataset.records) if problem]
    if problems:
        others = f" {len(problems) - 1} more images of {dataset.name} have a problem." if problems[1:] else ""
        raise InputError(problems[0] + others)


def _image_problem(record: dict) -> str:
    try:
        height, width = read_image(record["file_name"]).shape[:2]
    except InputError as error:
        return str(error)
    if (height, width) != (record["height"], record["width"]):
        return (
            f"{record['file_name']} is {width} x {height} px, but its labels are for {record['width']} x "
            f"{record['height']} px. Use the image that was labelled."
        )
    return ""

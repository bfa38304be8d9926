"""From the DATA and `--val` of `mcsam train` to its training and validation data."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mcsam_d2.data.catalog import Dataset, classes_with_objects, load_dataset, registered_names, split_names
from mcsam_d2.data.holdout import choose_held_out
from mcsam_d2.data.holdout_file import HELD_OUT, divide
from mcsam_d2.data.surveys.ground import hold_out, kept_off
from mcsam_d2.data.surveys.source import Source
from mcsam_d2.errors import InputError
from mcsam_d2.imagery.settings import PixelSettings

logger = logging.getLogger(__name__)


@dataclass
class Division:
    train: Dataset
    val: Dataset  # `train` itself, where there is too little data for two parts.
    held_out: bool = False  # Whether `val` was taken out of the training data.


def divide_data(data: str, images: str, val: str | None, val_images: str, settings: PixelSettings) -> Division:
    """The validation data is `val`, else the data's own val split, else a part that is held out. Never a test split."""
    train = load_dataset(split_name(data, images, "train"), images)
    if not classes_with_objects([train]):
        raise InputError(f"{data} holds no objects to train on. Label some, with masks.")
    if val:
        given = load_dataset(split_name(val, val_images, "val"), val_images)
        return Division(apart_from(train, [given]), given)
    if train.survey:
        if not (ground := hold_out(train.survey)):
            return Division(train, train)
        held_out = Dataset.of(ground, HELD_OUT)
        return Division(apart_from(train, [held_out]), held_out, held_out=True)
    own = _own_val(data, images, val_images)
    # A data.yaml often names the training images again, only because it must name some.
    if own and classes_with_objects([own]) and not _files(own) <= _files(train):
        return Division(train, own)
    if records := choose_held_out(train, settings):
        return Division(*divide(train, records), held_out=True)
    return Division(train, train)


def apart_from(train: Dataset, test_sets: Sequence[Dataset]) -> Dataset:
    """A survey without the ground on which other surveys are scored. Any other data set stays as it is."""
    survey = train.survey
    for test in test_sets:
        if survey and test.survey and test.name != train.name:
            survey = kept_off(survey, test.survey)
            if not len(survey.objects):
                raise InputError(
                    f"The validation ground on {test.survey.path} covers every training object. "
                    "Give a --val-area that leaves some."
                )
    return train if survey is None or survey is train.survey else Dataset.of(survey, train.name)


def split_name(data: str, images: str, split: str) -> str:
    """What `load_dataset` takes from any working folder: `data`, or its `split` if it has several."""
    splits = split_names(data, images)
    return absolute_name(f"{data}:{split}" if splits[1:] and split in splits else data)


def absolute_name(name: str) -> str:
    if not name or name in registered_names():
        return name
    if source := Source.named(name):
        return source.name
    return os.path.abspath(os.path.expanduser(name))  # noqa: PTH100, PTH111


def _own_val(data: str, images: str, val_images: str) -> Dataset | None:
    if {"train", "val"} <= set(split_names(data, images)):
        return load_dataset(split_name(data, images, "val"), val_images)
    sibling = data.removesuffix("_train") + "_val"
    if {data, sibling} <= set(registered_names()):
        try:
            return load_dataset(sibling)
        except InputError as error:  # It is registered whether or not the user has it.
            logger.warning("Not validating on %s. %s", sibling, error)
    return None


def _files(dataset: Dataset) -> set[Path]:
    return {Path(record["file_name"]) for record in dataset.records}

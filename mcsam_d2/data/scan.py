"""Decode every image of a data set once: which cannot be used, and which another data set holds too."""

import hashlib
import logging
import os
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path

from mcsam_d2.data.catalog import Dataset, objects
from mcsam_d2.errors import Problem
from mcsam_d2.imagery.faults import BadImage
from mcsam_d2.imagery.read import MOST_PIXELS, check_window, image_size, read_image, read_record
from mcsam_d2.imagery.settings import PixelSettings

logger = logging.getLogger(__name__)

_MOST_THREADS = 8  # Each holds a whole image.
_REPORT_S = 20


@dataclass
class Scan:
    dataset: Dataset
    errors: list[Problem] = field(default_factory=list)  # Training cannot start with these.
    warnings: list[Problem] = field(default_factory=list)  # The label reader's come first.
    # For each content, the records of each file that has it.
    files: dict[object, list[list[dict]]] = field(default_factory=lambda: defaultdict(list))


def scan_images(dataset: Dataset, settings: PixelSettings) -> Scan:
    logger.info(
        "Checking the %d %s of %s", len(dataset.records), "windows" if dataset.survey else "images", dataset.name
    )
    by_file = defaultdict(list)
    for record in dataset.records:
        by_file[str(record["file_name"])].append(record)
    scan, reported = Scan(dataset), time.monotonic()
    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
        for done, _ in enumerate(pool.map(partial(_scan_file, scan, settings), by_file.values()), 1):
            if time.monotonic() - reported > _REPORT_S:
                reported = time.monotonic()
                logger.info("File %d/%d", done, len(by_file))
    for problems in (scan.errors, scan.warnings):  # Threads finish in any order.
        problems.sort(key=str)
    scan.warnings[:0] = dataset.problems
    return scan


def _scan_file(scan: Scan, settings: PixelSettings, records: list[dict]) -> None:
    path = Path(records[0]["file_name"])
    try:
        height, width = image_size(path)
        for record in records:
            _check_size(path, record, height, width)
        if height * width > MOST_PIXELS:  # Usable only in windows, so it is known by its path.
            for record in records:
                read_record(record, settings)
            scan.files[path.resolve()].append(records)
            return
        pixels = read_image(path, settings)
    except BadImage as error:
        scan.errors.append(error.problem)
        return
    labelled = any(map(objects, records))
    if labelled and not pixels.any():
        cause = "The image has objects, yet all of it is black, transparent or without data."
        scan.warnings.append(Problem(str(path), cause, "Check its bands, its alpha band and its nodata value."))
    if labelled or pixels.min() != pixels.max():  # Blank tiles are alike without being copies.
        scan.files[height, width, hashlib.sha256(pixels.data).digest()].append(records)


def _check_size(path: Path, record: dict, height: int, width: int) -> None:
    if record.get("window"):
        check_window(path, record["window"], (height, width))
    elif (height, width) != (record["height"], record["width"]):
        raise BadImage(
            path,
            f"{path} is {width} x {height} px, but its labels are for {record['width']} x {record['height']} px.",
            "Use the image that was labelled.",
        )


def shared_images(first: Scan, second: Scan) -> list[Problem]:
    """One for each file of `second` that has the same pixels as one of `first`."""
    if first.dataset.survey and first.dataset.survey.hidden and second.dataset.survey:  # Training is kept off it.
        return []
    problems = []
    for content in first.files.keys() & second.files.keys():
        for records in second.files[content]:
            if twins := [str(twin[0]["file_name"]) for twin in first.files[content] if _overlap(twin, records)]:
                cause = f"This image of {second.dataset.name} is identical to {min(twins)} of {first.dataset.name}."
                remedy = "Remove the duplicate from one of the two, or it will flatter the score."
                problems.append(Problem(str(records[0]["file_name"]), cause, remedy))
    return sorted(problems, key=str)


def _overlap(first: list[dict], second: list[dict]) -> bool:
    """Two splits may take different windows of one scene."""
    windows = ([r.get("window") or (0, 0, r["width"], r["height"]) for r in records] for records in (first, second))
    return any(all(a[i] < b[i] + b[i + 2] and b[i] < a[i] + a[i + 2] for i in (0, 1)) for a, b in product(*windows))

"""LabelMe: a JSON file for each image."""

import math
from collections import Counter, defaultdict
from pathlib import Path

import cv2
import msgspec
import numpy as np

from mcsam_d2.errors import InputError
from mcsam_d2.imagery.read import image_size
from mcsam_d2.labels.files import Finder, folded, read_json
from mcsam_d2.labels.rasters import NO_IMAGE, UNLABELLED, decoded
from mcsam_d2.labels.records import (
    MOST_PIXELS,
    Collector,
    Draft,
    Labels,
    bad_entry,
    check_drafts,
    checked_size,
    class_name,
)
from mcsam_d2.labels.shapes import Segmentation, encoder_for, from_patch, to_patch, to_rle

_IGNORE, _BACKGROUND = "__ignore__", "_background_"
_NO_AREA = ("Points and lines are left out", "Draw objects as polygons.")
_MIXED = ("A group of several labels counts as an object of each", "If it is one object, give its shapes one label.")
_CIRCLE = np.exp(2j * np.pi * np.arange(72) / 72)


class _Shape(msgspec.Struct):
    label: str | int
    points: list[tuple[float, float]]
    group_id: int | float | str | None = None
    shape_type: str | None = None
    mask: bytes | None = None  # A PNG, in base64.


class _File(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_height: int | None = None
    image_width: int | None = None


def read_labelme(root: Path, labels: list[Path], images: list[Path]) -> Labels:
    contents = {file: read_json(file, _File, "LabelMe JSON", "Mend or delete it.") for file in labels}
    written = {class_name(shape.label) for content in contents.values() for shape in content.shapes if _has_area(shape)}
    names = sorted(written - {_IGNORE, _BACKGROUND})
    collector, finder, labelled = Collector(root), Finder(), dict[Path, Path]()
    by_stem = defaultdict(list)
    for image in images:
        by_stem[folded(image.stem)].append(image)
    for file, content in contents.items():
        found = _image_of(file, content.image_path or "", by_stem[folded(file.stem)], finder)
        if found is None:
            collector.note(NO_IMAGE, file)
            continue
        if (other := labelled.setdefault(found.resolve(), file)) != file:
            raise InputError(f"{other} and {file} both label {found}. Delete one, or mend its imagePath.")
        height, width = content.image_height, content.image_width
        size = checked_size((height, width) if height and width else image_size(found), found, file)
        collector.add(found, size, _drafts(content.shapes, names, size, file, collector), file)
    if not labelled:
        raise InputError(
            f"The images of {root}, such as that of {labels[0].name}, are not in it. "
            "Put each beside its JSON file, or name their folder with --images."
        )
    for image in images:
        if image.resolve() not in labelled:
            collector.note(UNLABELLED, image)
    return collector.finish(dict(enumerate(names, 1)))


def _image_of(file: Path, written: str, namesakes: list[Path], finder: Finder) -> Path | None:
    """The file's own name counts before `imagePath`, which goes stale when a pair is renamed or copied."""
    named = finder.loosely(file.parent, written)
    beside = [image for image in namesakes if image.parent == file.parent]
    if len(beside) == 1:
        return beside[0]
    return named if named and named.is_file() else namesakes[0] if len(namesakes) == 1 else None


def _kind(shape: _Shape) -> str:
    return (shape.shape_type or "polygon").strip().lower()


def _has_area(shape: _Shape) -> bool:
    return _kind(shape) not in ("point", "points", "line", "linestrip")


def _drafts(shapes: list[_Shape], names: list[str], size: tuple[int, int], file: Path, notes: Collector) -> list[Draft]:
    groups: dict[tuple, list[Draft]] = defaultdict(list)
    holes: list[Draft] = []
    for number, shape in enumerate(shapes, 1):
        name, where = class_name(shape.label), f"shape {number}"
        if not _has_area(shape):
            notes.note(_NO_AREA, file, where)
            continue
        if not name:
            raise bad_entry(file, where, "it has no label")
        # A part's category is its place in the file, until the parts are joined.
        part = Draft(where, number, _segmentation(shape, size, file, where))
        group = str(shape.group_id).strip().removesuffix(".0") if shape.group_id not in (None, "") else number
        (holes if name == _BACKGROUND else groups[name, group]).append(part)
    check_drafts([*holes, *(part for parts in groups.values() for part in parts)], *size, file)
    for group, count in Counter(group for _, group in groups).items():
        if count > 1:
            notes.note(_MIXED, file, f"group {group}")
    drafts = []
    for (name, _), parts in groups.items():
        joined = _joined(parts, [hole for hole in holes if hole.category > parts[0].category], *size)
        # COCO's protocol forgives a detection only in a crowd region of its own class.
        for category in range(len(names)) if name == _IGNORE else [names.index(name)]:
            drafts.append(Draft(parts[0].where, category, joined, crowd=int(name == _IGNORE)))
    return drafts


def _segmentation(shape: _Shape, size_hw: tuple[int, int], file: Path, where: str) -> Segmentation:
    kind, points = _kind(shape), shape.points
    if kind == "mask" and shape.mask and points and all(abs(value) < MOST_PIXELS for value in points[0]):
        mask = decoded(shape.mask, cv2.IMREAD_GRAYSCALE)
        if mask is not None:
            return from_patch(mask, int(points[0][0]), int(points[0][1]), *size_hw)
    if kind == "circle" and len(points) == 2:
        return [(complex(*points[0]) + math.dist(*points) * _CIRCLE).view(float).tolist()]
    if kind == "rectangle" and len(points) == 2:
        (x0, y0), (x1, y1) = points
        return [[x0, y0, x1, y0, x1, y1, x0, y1]]
    if kind in ("polygon", "rectangle", "oriented_rectangle", "rotation"):
        return [[value for point in points for value in point]] if len(points) >= 3 else []
    raise bad_entry(file, where, f"a {kind!r} of {len(points)} points cannot be read", "Draw it as a polygon.")


def _joined(parts: list[Draft], holes: list[Draft], height: int, width: int) -> Segmentation:
    """The parts as one mask, less the `_background_` that was drawn over them."""
    shapes = [part.segmentation for part in parts if part.segmentation]
    if not shapes or (not holes and not any(isinstance(shape, dict) for shape in shapes)):
        return [ring for shape in shapes for ring in shape]
    merged = encoder_for(height, width).merge([to_rle(shape, height, width) for shape in shapes])
    mask, x, y = to_patch(merged, height, width)
    for hole in (hole for hole in holes if hole.segmentation):
        cut, left, top = to_patch(hole.segmentation, height, width)
        rows, columns = np.nonzero(cut)
        rows, columns = rows + top - y, columns + left - x
        inside = (rows >= 0) & (rows < mask.shape[0]) & (columns >= 0) & (columns < mask.shape[1])
        mask[rows[inside], columns[inside]] = 0
    return from_patch(mask, x, y, height, width)

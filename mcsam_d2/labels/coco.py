"""COCO JSON, as the public data sets, Roboflow, CVAT and Label Studio write it."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from mcsam_d2.errors import InputError, some
from mcsam_d2.imagery.read import image_size
from mcsam_d2.labels.coco_images import find_images
from mcsam_d2.labels.files import read_json
from mcsam_d2.labels.isaid import CLASSES as ISAID_CLASSES
from mcsam_d2.labels.records import Collector, Draft, Labels, bad_entry, class_name
from mcsam_d2.labels.shapes import Segmentation

_Id = int | float | str
_NULL = msgspec.Raw(b"null")
_CROWD: dict[Any, int] = {0: 0, 1: 1, None: 0, "": 0, "0": 0, "1": 1, "false": 0, "true": 1}
_TWICE = ("Images are listed twice, so each entry's objects are background in the other", "Merge the entries.")
_CVAT_MASKS = (
    'CVAT gives every painted mask "iscrowd": 1, so these count as objects',
    'If one is a crowd region, delete its "attributes".',
)


class _Image(msgspec.Struct):
    id: _Id
    file_name: str
    height: int | None = None
    width: int | None = None
    window: tuple[int, int, int, int] | None = None  # Ours, for a patch of a scene.


class _Category(msgspec.Struct):
    id: _Id
    name: _Id


class _Annotation(msgspec.Struct, gc=False):
    image_id: _Id
    category_id: _Id
    id: Any = None
    segmentation: msgspec.Raw = _NULL  # Parsed an image at a time, or iSAID's would fill 3 GB.
    bbox: list[float] | None = None
    iscrowd: bool | _Id | None = None
    attributes: msgspec.Raw = _NULL


class _File(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] = []


class _Rle(msgspec.Struct):
    size: list[int]
    counts: str | list[int]


_SEGMENTATION = msgspec.json.Decoder(list[list[float]] | _Rle | None, strict=False)


def read_coco(file: Path, images: Path | None = None, known: Sequence[Path] = ()) -> Labels:
    """`images` is the images' folder, if the user names it. `known` are the images that a data set's folder holds."""
    content = read_json(file, _File, "COCO JSON", "Mend it or export it again as COCO.")
    names = {key: class_name(entry.name) for key, entry in _by_id(content.categories, "categories", file).items()}
    names = {key: names[key] for key in sorted(names, key=lambda k: (isinstance(k, str), k))}
    entries = _by_id(content.images, "images", file)
    by_image, used = defaultdict(list), Counter[Any]()
    for number, annotation in enumerate(content.annotations, 1):
        image, category = _id(annotation.image_id), _id(annotation.category_id)
        annotation.category_id = category
        annotation.id = f"number {number}" if annotation.id is None else annotation.id
        if image not in entries or category not in names:
            missing = f"image {image}" if image not in entries else f"category {category}"
            raise bad_entry(file, f"annotation {annotation.id}", f"it names {missing}, which is not listed")
        by_image[image].append(annotation)
        used[category] += 1
    content.annotations.clear()  # So that each image's entries are freed as its record is made.

    # Categories of one name are one class, under the id used most: a parent class often shares its child's name.
    main_id = {names[key]: key for key in sorted(names, key=used.__getitem__)}
    classes = {key: name for key, name in names.items() if main_id[name] == key}
    index_of_name = {name: index for index, name in enumerate(classes.values())}
    index_of = {key: index_of_name[name] for key, name in names.items()}

    collector = Collector(file)
    paths = find_images(file, [entry.file_name for entry in entries.values()], images, known)
    absent = ""
    if paths and not any(map(os.path.exists, paths)):  # Where only some are absent, the checks name those.
        absent = (
            f"The images of {file}, such as {paths[0].name}, are not {f'in {images}' if images else 'beside it'}. "
            "Name their folder with --images, or in DATASETS.TRAIN_IMAGES or DATASETS.TEST_IMAGES."
        )
        if not all(entry.height and entry.width for entry in entries.values()):
            raise InputError(f"{absent} The file does not give their sizes.")
    for (key, entry), image_id, path in zip(entries.items(), _of_one_type(entries), paths, strict=True):
        if not (entry.height and entry.width) and not os.path.exists(path):  # noqa: PTH110, the name may be too long.
            raise bad_entry(file, f"image {key}", f"it has no size, and {path} does not exist", "Check the path.")
        size = (entry.height, entry.width) if entry.height and entry.width else image_size(path)
        drafts = [_draft(annotation, index_of, collector) for annotation in by_image.pop(key, [])]
        collector.add(path, size, drafts, file, image_id=image_id, **({"window": entry.window} if entry.window else {}))
    for (path, _), count in Counter(zip(paths, (entry.window for entry in entries.values()), strict=True)).items():
        if count > 1:
            collector.note(_TWICE, path)
    categories = {_id(entry.id): entry for entry in content.categories}
    ids = _of_one_type({key: categories[key] for key in classes})
    is_isaid = file.name.lower().startswith("isaid") or {*classes.values()} == {*ISAID_CLASSES.values()}
    labels = collector.finish(dict(zip(ids, classes.values(), strict=True)), "isaid" if is_isaid else "coco")
    labels.absent_images = absent
    return labels


def _draft(entry: _Annotation, index_of: dict[Any, int], collector: Collector) -> Draft:
    where = f"annotation {entry.id}"
    try:
        segmentation = _segmentation(entry.segmentation)
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError) as error:
        raise bad_entry(collector.source, where, f"its segmentation is neither polygons nor RLE ({error})") from error
    crowd = _CROWD.get(entry.iscrowd.strip().lower() if isinstance(entry.iscrowd, str) else entry.iscrowd)
    if crowd is None:
        raise bad_entry(collector.source, where, f"iscrowd is {entry.iscrowd!r}", "Make it 0 or 1.")
    if crowd and isinstance(segmentation, dict) and b'"occluded"' in bytes(entry.attributes):
        collector.note(_CVAT_MASKS, collector.source, where)
        crowd = 0
    return Draft(where, index_of[entry.category_id], segmentation, entry.bbox, crowd)


def _segmentation(raw: msgspec.Raw) -> Segmentation:
    text = bytes(raw)
    if len(text) > 100 and text[:2] + text[-2:] == b"[[]]" == text.translate(None, b"0123456789, "):
        # A traced outline, as iSAID's are. numpy reads it in half the time, making no Python floats.
        return [np.fromstring(text[2:-2], np.int64, text.count(b",") + 1, sep=",")]
    try:
        value = _SEGMENTATION.decode(raw)
    except msgspec.ValidationError:
        # Home-made converters leave out a level of brackets, or put a pair round each point.
        written = msgspec.json.decode(raw) or []
        if not isinstance(written, list):
            raise
        rings = written if not written or isinstance(written[0], list) else [written]
        value = [np.array(ring, float).ravel().tolist() for ring in rings]
    if isinstance(value, _Rle):
        return {"size": value.size, "counts": value.counts}
    if value and len(value[0]) == 2 and all(len(point) == 2 for point in value):
        return [[number for point in value for number in point]]
    return value or []


def _id(value: Any) -> Any:
    """Exporters write one id as 2, 2.0 or "2"."""
    if type(value) is int:
        return value
    text = str(value).strip()
    return int(whole[1]) if (whole := re.fullmatch(r"(-?\d{1,100})(\.0+)?", text)) else text


def _of_one_type(entries: dict[Any, Any]) -> list[Any]:
    """pycocotools sorts ids, so where some are text, all stay as they were written."""
    return list(entries) if all(isinstance(key, int) for key in entries) else [str(e.id) for e in entries.values()]


def _by_id(entries: Sequence[Any], kind: str, file: Path) -> dict[Any, Any]:
    ids = [_id(entry.id) for entry in entries]
    if repeated := [key for key, count in Counter(ids).items() if count > 1]:
        raise InputError(f"{file}: several {kind} have the id {some(repeated)}. Give each an id of its own.")
    return dict(zip(ids, entries, strict=True))

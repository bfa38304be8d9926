"""Read a COCO JSON file into records, cleaned once for training and evaluation alike."""

import json
import logging
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from mcsam_d2.errors import InputError, some
from mcsam_d2.labels.shapes import Segmentation, to_rle

logger = logging.getLogger(__name__)


def read_coco(file: Path, images: Path | None = None) -> tuple[list[dict], dict[Any, str]]:
    """Detectron2 records (boxes as x, y, w, h; classes counted from 0), and the class names by the file's ids."""
    try:
        return _records(json.loads(file.read_bytes()), file, images)
    except OSError as error:
        raise InputError(f"Cannot open the labels {file} ({error.strerror}). Check the path.") from error
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"an entry has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{file} is not valid COCO JSON ({cause}). Mend it or export it again.") from error


def _records(content: dict, file: Path, images: Path | None) -> tuple[list[dict], dict[Any, str]]:
    categories = _by_id(content["categories"], "categories")
    names = {key: str(categories[key]["name"]) for key in sorted(categories, key=lambda k: (isinstance(k, str), k))}
    # Categories of one name are one class, under the id used most: a parent class often shares its child's name.
    used = Counter(_id(entry["category_id"]) for entry in content["annotations"])
    main_id = {names[key]: key for key in sorted(names, key=used.__getitem__)}
    classes = {key: name for key, name in names.items() if main_id[name] == key}
    index_of = {name: index for index, name in enumerate(classes.values())}
    entries = _by_id(content["images"], "images")
    if not entries:
        raise InputError(f"{file} lists no images. Export it again.")
    relative = {key: entry["file_name"].replace("\\", "/") for key, entry in entries.items()}
    folder = images or _find_images(file, list(relative.values()))
    records = {
        key: {
            "file_name": str(folder / relative[key]),
            "image_id": image_id,
            "height": int(entry["height"]),
            "width": int(entry["width"]),
            "annotations": [],
        }
        for (key, entry), image_id in zip(entries.items(), _of_one_type(entries), strict=True)
    }
    empty = []
    for entry in content["annotations"]:
        image, category = _id(entry["image_id"]), _id(entry["category_id"])
        if image not in records or category not in names:
            raise ValueError(
                f"annotation {entry.get('id')} names image {image} and category {category}; one is not listed"
            )
        annotation = _annotation(entry, records[image]["height"], records[image]["width"])
        if annotation is None:
            empty.append(entry.get("id"))
        else:
            records[image]["annotations"].append({**annotation, "category_id": index_of[names[category]]})
    if used and not any("segmentation" in a for record in records.values() for a in record["annotations"]):
        raise InputError(f"{file} holds boxes and no masks. Label the objects with polygons or masks.")
    if empty:
        logger.warning("%s: left out %d annotations that cover no pixel (ids %s).", file, len(empty), some(empty))
    return list(records.values()), dict(
        zip(_of_one_type({key: categories[key] for key in classes}), classes.values(), strict=True)
    )


def _id(value: Any) -> Any:
    """Exporters write one id as 2, 2.0 or "2"."""
    return int(value) if isinstance(value, float) or str(value).isdecimal() else value


def _of_one_type(entries: dict[Any, dict]) -> list[Any]:
    """pycocotools sorts ids, so where some are text, all stay as they were written."""
    return list(entries) if all(isinstance(key, int) for key in entries) else [str(e["id"]) for e in entries.values()]


def _by_id(entries: list[dict], kind: str) -> dict[Any, dict]:
    ids = [_id(entry["id"]) for entry in entries]
    if repeated := [key for key, count in Counter(ids).items() if count > 1]:
        raise ValueError(f"several {kind} have the id {some(repeated)}")
    return dict(zip(ids, entries, strict=True))


def _find_images(file: Path, names: list[str]) -> Path:
    near = [file.parent / part for part in (file.stem, "", "images", "imgs", "../images", "../imgs")]
    found = [sum((folder / name).is_file() for name in names[:100]) for folder in near]
    if not any(found):
        raise InputError(
            f"The images of {file}, such as {names[0]}, are not beside it. "
            "Name their folder in DATASETS.TRAIN_IMAGES or DATASETS.TEST_IMAGES."
        )
    return near[found.index(max(found))]


def _annotation(entry: dict, height: int, width: int) -> dict | None:
    segmentation = _segmentation(entry.get("segmentation") or [], height, width)
    if not segmentation:
        return {"bbox": _box(entry["bbox"])} if entry.get("bbox") else None
    rle = to_rle(segmentation, height, width)
    area = int(coco_mask.area(rle))
    if not area:
        return None
    return {
        "segmentation": segmentation,
        "bbox": _box(entry.get("bbox") or coco_mask.toBbox(rle)),
        "area": area,
        "iscrowd": int(entry.get("iscrowd") or 0),
    }


def _box(values: Any) -> list[float]:
    x, y, width, height = map(float, values)
    if not np.isfinite(x + y + width + height):
        raise ValueError(f"the box {values} is not four numbers")
    return [x, y, width, height]


def _segmentation(value: Any, height: int, width: int) -> Segmentation:
    if isinstance(value, dict):
        counts = value["counts"]
        if list(value["size"]) != [height, width] or (isinstance(counts, list) and sum(counts) != height * width):
            raise ValueError(f"an RLE mask of size {value['size']} does not fit its image of {[height, width]}")
        return value
    rings = [np.asarray(ring, float).reshape(-1, 2) for ring in value]
    # pycocotools walks every pixel of an edge, and crashes on one without an end.
    if not all((np.abs(ring) < 10 * max(height, width)).all() for ring in rings):
        raise ValueError("a polygon has a point far outside its image")
    return [ring.ravel().tolist() for ring in rings if len(ring) >= 3]

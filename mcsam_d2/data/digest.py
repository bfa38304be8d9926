"""A digest of training data, by which a resumed run knows that it has the same. The data may have moved."""

import hashlib
from pathlib import Path

import numpy as np

from mcsam_d2.data.catalog import box_xywh


def digest_of(records: list[dict]) -> str:
    """Of the labels, their order, and each image's name and size in bytes."""
    digest = hashlib.sha256()
    for record in records:
        path = Path(record["file_name"])
        unlabelled = round(record["unlabelled"].area, -1) if "unlabelled" in record else 0
        digest.update(ascii((path.name, path.stat().st_size, [*record.get("window", ())], unlabelled)).encode())
        for annotation in record["annotations"]:
            facts = [annotation["category_id"] or 0, annotation.get("iscrowd", 0), *box_xywh(annotation)]
            shape = annotation["segmentation"]
            for part in (facts, *([shape["counts"]] if isinstance(shape, dict) else shape)):
                digest.update(_as_bytes(part))
    return digest.hexdigest()


def _as_bytes(part: object) -> bytes:
    if isinstance(part, str):
        return part.encode()
    return part if isinstance(part, bytes) else np.asarray(part, "<f4").tobytes()

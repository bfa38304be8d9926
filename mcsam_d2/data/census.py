"""What data sets hold, in numbers and as text. Crowd regions count only as such."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from tabulate import tabulate

from mcsam_d2.data.catalog import Dataset, box_xywh, mask_area, objects

_PERCENTILES = {"min": 0, "p10": 10, "median": 50, "p90": 90, "max": 100}
_SIZE_BANDS = {"small": 0, "medium": 32**2, "large": 96**2}  # COCO's, by the least area in pixels.


def take_census(datasets: Sequence[Dataset]) -> dict[str, Any]:
    """Totals over all, with classes matched by name."""
    classes: Counter[str] = Counter()
    splits = {}
    for dataset in datasets:
        counts = Counter(a["category_id"] for record in dataset.records for a in objects(record))
        for index in sorted(counts):
            classes[dataset.class_names[index]] += counts[index]
        splits[dataset.name] = {"images": dataset.images, "instances": counts.total()}
    records = [record for dataset in datasets for record in dataset.records]
    areas = np.array([mask_area(a, record) for record in records for a in objects(record)], np.int64)
    sides = np.array([max(box_xywh(a)[2:]) for record in records for a in objects(record)])
    images = [image for d in datasets for image in ([d.records] if d.survey else ([record] for record in d.records))]
    per_image = [sum(len(objects(record)) for record in image) for image in images]
    bands = np.histogram(areas, [*_SIZE_BANDS.values(), np.inf])[0]
    return {
        "images": len(images),
        "instances": len(areas),
        "mask_pixels": int(areas.sum()),
        "classes": dict(classes),
        "splits": splits,
        "images_without_objects": per_image.count(0),
        "crowd_regions": sum(len(record.get("annotations", [])) for record in records) - len(areas),
        "most_instances": max(per_image, default=0),
        "most_instances_file": str(images[int(np.argmax(per_image))][0]["file_name"]) if len(areas) else None,
        "sizes": dict(zip(_SIZE_BANDS, bands.tolist(), strict=True)),
        "area_px": _spread(areas),
        "longer_side_px": _spread(sides),
    }


def _spread(values: np.ndarray) -> dict[str, float]:
    return {name: round(float(np.percentile(values, at)), 1) for name, at in _PERCENTILES.items() if len(values)}


def describe(census: dict[str, Any]) -> str:
    parts = [
        f"Images: {census['images']:,} ({census['images_without_objects']:,} without objects)\n"
        f"Objects: {census['instances']:,}, covering {census['mask_pixels']:,} px\n"
        f"Crowd regions: {census['crowd_regions']:,}"
    ]
    if len(census["splits"]) > 1:
        rows = [(name, *counts.values()) for name, counts in census["splits"].items()]
        parts.append(tabulate(rows, ("Split", "Images", "Objects"), disable_numparse=[0]))
    if census["instances"]:
        parts[0] += f"\nMost objects in one image: {census['most_instances']:,} ({census['most_instances_file']})"
        parts.append(tabulate(census["classes"].items(), ("Class", "Objects"), disable_numparse=[0]))
        rows = [("Longer side", *census["longer_side_px"].values()), ("Area", *census["area_px"].values())]
        parts.append(tabulate(rows, ("Pixels", *_PERCENTILES), floatfmt=".0f"))
        parts.append("COCO's sizes: " + ", ".join(f"{count:,} {name}" for name, count in census["sizes"].items()))
    return "\n\n".join(parts)

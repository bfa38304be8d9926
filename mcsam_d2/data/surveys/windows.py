"""A survey as records: windows of its raster. Each object belongs to one window, which holds it whole."""

from collections import defaultdict

import numpy as np
import shapely

from mcsam_d2.data.surveys.survey import Survey
from mcsam_d2.geo.shapes import Shape, only_polygons
from mcsam_d2.labels.records import annotation_of
from mcsam_d2.labels.shapes import from_patch, to_rle

_CELL_OBJECTS, _CELL_PX = 16, (384, 3072)  # A cell's side in lengths of the median object, and its limits.
_MARGIN = 1 / 6  # Of a cell's side, round it.


def box_centres(boxes_xyxy: np.ndarray) -> np.ndarray:
    return (boxes_xyxy[:, :2] + boxes_xyxy[:, 2:]) / 2


def lay_windows(survey: Survey, boxes_xyxy: np.ndarray, anchors_xy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Windows `(W, 4)` that cover the ground, and for each box the one that holds it: that of its anchor's cell."""
    if survey.ground.is_empty:
        return np.zeros((0, 4), int), np.zeros(0, int)
    low, high = np.reshape(survey.ground.bounds, (2, 2)).round(2)  # The same once it has been saved and read.
    counts = np.ceil((high - low) / np.clip(_CELL_OBJECTS * survey.typical_px, *_CELL_PX)).astype(int).clip(1)
    sides = (high - low).clip(1) / counts
    corners = low + sides * np.indices(counts[::-1]).reshape(2, -1)[::-1].T
    cells = ((anchors_xy - low) // sides).clip(0, counts - 1).astype(int) @ (1, counts[0])
    shapely.prepare(survey.ground)
    used = shapely.intersects(survey.ground, shapely.box(*corners.T, *(corners + sides).T))
    used[cells] = True
    margin = _MARGIN * max(*sides, _CELL_PX[0])
    starts, stops = corners - margin, corners + sides + margin
    np.minimum.at(starts, cells, boxes_xyxy[:, :2])
    np.maximum.at(stops, cells, boxes_xyxy[:, 2:])
    windows = np.hstack([np.floor(starts).clip(0), np.minimum(np.ceil(stops), survey.place.size_hw[::-1])])
    return windows[used].astype(int), (used.cumsum() - 1)[cells]


def records_of(survey: Survey, layout: tuple[np.ndarray, np.ndarray] | None = None) -> list[dict]:
    """`layout` is from `lay_windows`, for the survey's objects and perhaps more boxes after them."""
    boxes = survey.objects.boxes_xyxy
    windows, owners = layout or lay_windows(survey, boxes, box_centres(boxes))
    frames, seen = shapely.box(*windows.T), defaultdict(list)
    for window, index in shapely.STRtree(shapely.box(*boxes.T)).query(frames).T.tolist():
        seen[window].append(index)
    ground, hidden = (shapely.STRtree(shapely.get_parts(shape)) for shape in (survey.ground, survey.hidden))
    records = []
    for number, ((x0, y0, x1, y1), frame) in enumerate(zip(windows.tolist(), frames, strict=True)):
        width, height = x1 - x0, y1 - y0
        record: dict = {"file_name": str(survey.path), "image_id": number + 1, "window": (x0, y0, width, height)}
        record |= {"height": height, "width": width, "annotations": [], "neighbours": []}
        for index in sorted(seen[number]):
            x, y = boxes[index, :2].tolist()
            mask = from_patch(survey.objects.masks[index], x - x0, y - y0, height, width)
            annotation = annotation_of(to_rle(mask, height, width), int(survey.objects.class_indices[index]))
            record["annotations" if owners[index] == number else "neighbours"].append(annotation)
        regions = {"unlabelled": frame.difference(_within(frame, ground)), "hidden": _within(frame, hidden)}
        for key, region in regions.items():
            if not (region := only_polygons(region)).is_empty:
                record[key] = shapely.affinity.translate(region, -x0, -y0)
        records.append(record)
    return records


def _within(frame: Shape, parts: shapely.STRtree) -> Shape:
    return shapely.MultiPolygon(list(parts.geometries[parts.query(frame)])).intersection(frame)

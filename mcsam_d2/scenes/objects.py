"""From a scene's tile results to its whole objects."""

from collections.abc import Iterable, Iterator

import numpy as np
import shapely

from mcsam_d2.geo.shapes import Shape
from mcsam_d2.inference.detections import Found
from mcsam_d2.scenes.finding import Result, unpack
from mcsam_d2.scenes.plan import Scene
from mcsam_d2.scenes.stitch import stitch

_BATCH_OBJECTS, _BATCH_PIXELS = 2000, 1 << 23
_SAMPLED_SIDE_PX = 256


def objects_of(scene: Scene, results: Iterable[Result]) -> Iterator[Found]:
    """In batches that are worth a call to GEOS or GDAL. There is always one, which may be empty."""
    parts, objects, pixels = list[Found](), 0, 0
    for found in stitch(((result.tile, unpack(result.packed)) for result in results), scene.place.size_hw):
        if objects >= _BATCH_OBJECTS or pixels >= _BATCH_PIXELS:
            yield Found.joined(parts)
            parts, objects, pixels = [], 0, 0
        parts.append(found if scene.area is None else found[mostly_in(scene.area, found)])
        objects, pixels = objects + len(parts[-1]), pixels + sum(mask.size for mask in parts[-1].masks)
    yield Found.joined(parts)


def mostly_in(area: Shape, found: Found) -> np.ndarray:
    """Which objects have at least half of their pixels in the area."""
    shapely.prepare(area)
    boxes = shapely.box(*found.boxes_xyxy.T)
    kept = shapely.contains(area, boxes)
    for index in np.flatnonzero(shapely.intersects(area, boxes) & ~kept):
        (x, y), mask = found.boxes_xyxy[index, :2], found.masks[index]
        step = 1 + min(mask.shape) // _SAMPLED_SIDE_PX
        rows, columns = np.nonzero(mask[::step, ::step])
        inside = shapely.contains_xy(area, x + step * columns + 0.5, y + step * rows + 0.5)
        kept[index] = 2 * inside.sum() >= len(inside)
    return kept

"""Join what overlapping tiles found into whole objects, by their masks.

A detection inside its tile's core is final, and one outside it is another tile's to report. Only those that cross a
seam are kept as views, and linked to the neighbours' views that show the same pixels.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby

import cv2
import numpy as np

from mcsam_d2.inference.detections import Found
from mcsam_d2.scenes.tiles import Box, Tile

_SAME_IOU = 0.5
_OTHER_CLASS = 0.7  # Tiles may differ on an object's class, but a view of the same class goes first.
_EARLIER = ((0, -1), (-1, -1), (-1, 0), (-1, 1))  # A tile's neighbours that come before it, as rows and columns.


@dataclass(eq=False)
class _View:
    tile: Tile
    score: float
    kind: int
    mask: np.ndarray
    box: Box
    group: list["_View"] = field(default_factory=list)  # The views of one object share one list.

    def paint(self, canvas: np.ndarray, frame: Box, within: Box | None = None) -> None:
        """Add the mask to a canvas that covers `frame`."""
        shown = _shared(_shared(self.box, frame), within or frame)
        _part(canvas, frame, shown)[:] |= _part(self.mask, self.box, shown)


def stitch(results: Iterable[tuple[Tile, Found]], size_hw: tuple[int, int]) -> Iterator[Found]:
    """`results` run row by row, with boxes in the scene's pixels. Tiles may be absent.

    It holds the views of two rows, and of the objects that run on into them.
    """
    views: dict[tuple[int, int], list[_View]] = {}
    for row, tiles in groupby(results, lambda result: result[0].row):
        for tile, found in tiles:
            low, high = found.boxes_xyxy[:, :2], found.boxes_xyxy[:, 2:]
            inside = ((low >= tile.core[:2]) & (high <= tile.core[2:])).all(1)
            reaching = ((low < tile.core[2:]) & (high > tile.core[:2])).all(1)
            yield found[inside]
            own = views[row, tile.column] = _views(tile, found[reaching & ~inside])
            for down, across in _EARLIER:
                _link(own, views.get((row + down, tile.column + across), []))
        above = [view for key in list(views) if key[0] < row for view in views.pop(key)]
        yield _settled([group for group in _groups(above) if all(view.tile.row < row for view in group)], size_hw)
    yield _settled(_groups(view for own in views.values() for view in own), size_hw)


def _views(tile: Tile, found: Found) -> list[_View]:
    rows = zip(found.scores.tolist(), found.class_indices.tolist(), found.masks, found.boxes_xyxy.tolist(), strict=True)
    views = [_View(tile, *row) for row in rows]
    for view in views:
        view.group.append(view)
    return views


def _groups(views: Iterable[_View]) -> list[list[_View]]:
    return list({id(view.group): view.group for view in views}.values())


def _link(ours: list[_View], theirs: list[_View]) -> None:
    """Join each view of one tile to those of another that are most like it."""
    if not (ours and theirs):
        return
    both_see = _shared(ours[0].tile.box, theirs[0].tile.box)
    a, b = (np.array([view.box for view in views]) for views in (ours, theirs))
    near = ((a[:, None, :2] < b[:, 2:]) & (b[:, :2] < a[:, None, 2:])).all(2)
    pairs = [(ours[i], theirs[j], _likeness(ours[i], theirs[j], both_see)) for i, j in np.argwhere(near).tolist()]
    best: dict[_View, float] = defaultdict(lambda: _SAME_IOU)
    for one, other, likeness in pairs:
        best[one], best[other] = max(best[one], likeness), max(best[other], likeness)
    for one, other, likeness in pairs:
        if likeness >= min(best[one], best[other]) and one.group is not other.group:
            smaller, larger = sorted((one.group, other.group), key=len)
            larger += smaller
            for view in smaller:
                view.group = larger


def _likeness(one: _View, other: _View, both_see: Box) -> float:
    """The best IoU of any connected part: where one tile sees a U, the other may see its two arms."""
    frame = _shared(_hull([one.box, other.box]), both_see)
    a, b = _canvas(frame), _canvas(frame)
    one.paint(a, frame)
    other.paint(b, frame)
    common, either = a & b, a | b
    if not common.any():
        return 0.0
    weight = 1.0 if one.kind == other.kind else _OTHER_CLASS
    if np.array_equal(common, either):
        return weight
    count, parts = cv2.connectedComponents(either.view(np.uint8))
    return weight * float((np.bincount(parts[common], minlength=count)[1:] / np.bincount(parts[either])[1:]).max())


def _settled(groups: list[list[_View]], size_hw: tuple[int, int]) -> Found:
    objects = []
    for group in groups:
        frame, tiles = _hull([view.box for view in group]), list(dict.fromkeys(view.tile for view in group))
        witness = max(tiles, key=lambda tile: _clearance(frame, tile.box, size_hw))
        # A tile that sees all of it knows best, also whether it is one object or several.
        whole = _clearance(frame, witness.box, size_hw) >= 0
        for view in [view for view in group if view.tile is witness] if whole else [_joined(group, tiles, frame)]:
            owned = sum(np.count_nonzero(_part(view.mask, view.box, _shared(view.box, tile.core))) for tile in tiles)
            # Otherwise most of it lies with tiles that found nothing there, or have reported it.
            if 2 * owned >= np.count_nonzero(view.mask) > 0:
                objects.append((view.score, view.kind, view.mask, *view.box[:2]))
        group.clear()  # Its views refer to it, and so would wait for the collector.
    return Found.of(objects)


def _joined(group: list[_View], tiles: list[Tile], frame: Box) -> _View:
    """Each pixel as the tile saw it in whose core it lies."""
    mask = _canvas(frame)
    for view in group:
        view.paint(mask, frame)
    for tile in tiles:
        _part(mask, frame, _shared(frame, tile.core))[:] = False
    for view in group:
        view.paint(mask, frame, view.tile.core)
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    box = (frame[0] + x, frame[1] + y, frame[0] + x + width, frame[1] + y + height)
    largest = max(group, key=lambda view: np.count_nonzero(view.mask))
    return _View(largest.tile, largest.score, largest.kind, _part(mask, frame, box), box)


def _clearance(box: Box, tile: Box, size_hw: tuple[int, int]) -> float:
    """From a box to the nearest edge of a tile, other than the scene's own."""
    ends = (0, 0, size_hw[1], size_hw[0])
    gaps = ((box[side] - tile[side]) * (1 if side < 2 else -1) for side in range(4) if tile[side] != ends[side])
    return min(gaps, default=math.inf)


def _shared(a: Box, b: Box) -> Box:
    """It may have no pixels."""
    x, y = max(a[0], b[0]), max(a[1], b[1])
    return x, y, max(x, min(a[2], b[2])), max(y, min(a[3], b[3]))


def _hull(boxes: list[Box]) -> Box:
    x0, y0, x1, y1 = zip(*boxes, strict=True)
    return min(x0), min(y0), max(x1), max(y1)


def _canvas(box: Box) -> np.ndarray:
    return np.zeros((box[3] - box[1], box[2] - box[0]), bool)


def _part(values: np.ndarray, frame: Box, box: Box) -> np.ndarray:
    """Of `values` that cover `frame`."""
    if box[0] == box[2] or box[1] == box[3]:
        return values[:0, :0]
    return values[box[1] - frame[1] : box[3] - frame[1], box[0] - frame[0] : box[2] - frame[0]]

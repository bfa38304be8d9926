"""Give buildings straight walls and right angles."""

import numpy as np
import shapely

from mcsam_d2.geo.place import Place
from mcsam_d2.geo.shapes import Shape, centres

_LEAST_WALL_PX = 3.0  # A smaller step in a wall is noise.
_LEAST_IOU = 0.85  # A shape that fits no better, such as a round or a five-sided one, stays as it is.
_SMOOTHING = 5  # Points, one pixel apart, over which a wall's direction is taken.


def squared(shapes: np.ndarray, place: Place) -> np.ndarray:
    """In pixels. The angles are right on the ground, even where pixels are not square."""
    frames = place.ground_frames(centres(shapes))
    frames[~np.isfinite(frames).all((1, 2))] = np.eye(2)
    frames /= np.sqrt(np.abs(np.linalg.det(frames)))[:, None, None]
    result = shapes.copy()
    for index, (shape, frame) in enumerate(zip(shapes, frames, strict=True)):
        fitted = _fit(shape, frame)
        if fitted.is_valid and fitted.intersection(shape).area >= _LEAST_IOU * fitted.union(shape).area:
            result[index] = fitted
    return result


def _fit(shape: Shape, frame: np.ndarray) -> Shape:
    parts = [
        [_points(ring) @ frame.T @ (1, 1j) for ring in shapely.get_rings(part)] for part in shapely.get_parts(shape)
    ]
    turn, back = _direction([ring for rings in parts for ring in rings]), np.linalg.inv(frame).T
    polygons = []
    for rings in parts:
        corners = [(_corners(ring / turn) * turn).view(float).reshape(-1, 2) @ back for ring in rings]
        polygons.append(shapely.Polygon(corners[0], corners[1:]))
    return shapely.MultiPolygon(polygons)


def _points(ring: Shape) -> np.ndarray:
    """The middles of the pixel edges, which lie closer to the true wall than their corners do."""
    points = shapely.get_coordinates(shapely.segmentize(ring, 1))
    return (points[1:] + points[:-1]) / 2


def _direction(rings: list[np.ndarray]) -> complex:
    """Of the walls, as a complex number of length 1: the turn at which the points pile up most on both axes."""
    points = np.concatenate(rings)
    turns = np.exp(1j * np.radians(np.arange(0, 90, 0.5)))
    turned = (points - points.mean()) / turns[:, None]
    sharpness = np.zeros(len(turns))
    for values in (turned.real, turned.imag):
        cells = 2 * (values - values.min())
        low, width = cells.astype(int), int(cells.max()) + 2
        places, upper = (low + width * np.arange(len(turns))[:, None]).ravel(), (cells - low).ravel()
        size = width * len(turns)
        piles = np.bincount(places, 1 - upper, size) + np.bincount(places + 1, upper, size)
        sharpness += np.square(np.convolve(piles, (1, 2, 3, 2, 1), "same")).reshape(len(turns), -1).sum(1)
    return turns[sharpness.argmax()]


def _corners(points: np.ndarray) -> np.ndarray:
    """Of the walls through a ring's points, which are x + iy along the walls' axes."""
    steps = np.roll(points, -(_SMOOTHING // 2)) - np.roll(points, _SMOOTHING // 2)
    level = np.abs(steps.real) > np.abs(steps.imag)
    changes = np.flatnonzero(level != np.roll(level, 1))
    runs = np.split(np.roll(np.arange(len(points)), -changes[0]), changes[1:] - changes[0]) if len(changes) else []
    # Each wall has its points' places across it. Level and upright walls take turns.
    walls = [(bool(level[run[0]]), points[run].imag if level[run[0]] else points[run].real) for run in runs]
    while len(walls) > 4:
        places = np.array([np.median(own) for _, own in walls])
        lengths = np.abs(np.roll(places, -1) - np.roll(places, 1))
        if lengths.min() >= _LEAST_WALL_PX:
            break
        start = int(lengths.argmin()) - 1
        before, _, after, *rest = walls[start:] + walls[:start]
        walls = [(before[0], np.concatenate([before[1], after[1]])), *rest]
    if len(walls) < 4:
        xs, ys = np.sort([points.real, points.imag])[:, [0, -1]]
        return xs[[0, 1, 1, 0]] + 1j * ys[[0, 0, 1, 1]]
    offsets = np.array([np.median(own) * (1j if is_level else 1) for is_level, own in walls])
    return offsets + np.roll(offsets, -1)

"""Objects' sizes and directions on the ground, whatever the scene's projection."""

import cv2
import numpy as np
import shapely

from mcsam_d2.geo.place import Place
from mcsam_d2.geo.shapes import centres


def measure(shapes: np.ndarray, place: Place) -> dict[str, np.ndarray]:
    """Of shapes in pixels. Length, width and axis are those of the smallest rectangle round each. NaN off the Earth."""
    middles = centres(shapes)
    frames = place.ground_frames(middles)
    known, sides = np.isfinite(frames).all((1, 2)), np.full((len(shapes), 2, 2), np.nan)
    if known.any():
        points, owners = shapely.get_coordinates(shapes[known], return_index=True)
        (x, y), own = (points - middles[known][owners]).T, frames[known][owners]
        metres = own[:, :, 0] * x[:, None] + own[:, :, 1] * y[:, None]
        rectangles = [
            cv2.minAreaRect(part) for part in np.split(metres.astype("f4"), np.flatnonzero(np.diff(owners)) + 1)
        ]
        sides[known] = np.diff([cv2.boxPoints(rectangle)[:3] for rectangle in rectangles], axis=1)
    lengths = np.linalg.norm(sides, axis=2)
    east, north = sides[np.arange(len(shapes)), (lengths[:, 1] > lengths[:, 0]).astype(int)].T
    pixel_m2 = np.abs(frames[:, 0, 0] * frames[:, 1, 1] - frames[:, 0, 1] * frames[:, 1, 0])
    return {
        "area_m2": (shapely.area(shapes) * pixel_m2).round(4),
        "length_m": lengths.max(1).round(3),
        "width_m": lengths.min(1).round(3),
        "axis_deg": np.degrees(np.arctan2(east, north)).round(1) % 180,
        "area_px": shapely.area(shapes).round(2),
    }

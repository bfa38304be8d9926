"""From masks to polygons that follow their pixels' edges exactly."""

import cv2
import numpy as np
import shapely

from mcsam_d2.inference.detections import Found


def outlines(found: Found) -> np.ndarray:
    """As `rasterio.features.shapes` gives them, but quickly. Where pixels meet only at a corner, a ring
    touches itself, which `valid` turns into parts or holes.

    OpenCV traces through the centres of the outermost pixels. At twice the size, each of those lies beside a corner.
    """
    rings, ring_counts, part_counts = [], [], []
    for mask, (x, y) in zip(found.masks, (2 * found.boxes_xyxy[:, :2] + 1).tolist(), strict=True):
        doubled = cv2.resize(mask.view(np.uint8), None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
        contours, tree = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE, offset=(x, y))
        parts: dict[int, list] = {}
        for index, parent in enumerate(tree[0, :, 3].tolist() if contours else ()):  # A hole follows its parent.
            parts.setdefault(index if parent < 0 else parent, []).append(contours[index])
        part_counts.append(len(parts))
        for part in parts.values():
            ring_counts.append(len(part))
            rings += part
    if not rings:
        return np.full(len(found), shapely.MultiPolygon())
    points, ends = np.concatenate(rings)[:, 0] // 2, np.cumsum([len(ring) for ring in rings])
    starts = np.concatenate([[0], ends[:-1]])
    points = np.insert(points, ends, points[starts], axis=0)  # Closed.
    starts += np.arange(len(starts))
    moved = np.concatenate([[True], (points[1:, 0] != points[:-1, 0]) | (points[1:, 1] != points[:-1, 1])])
    moved[starts] = True
    ring_starts = np.append(moved.cumsum()[starts] - 1, moved.sum())
    offsets = (ring_starts, np.cumsum([0, *ring_counts]), np.cumsum([0, *part_counts]))
    return shapely.from_ragged_array(shapely.GeometryType.MULTIPOLYGON, points[moved].astype(float), offsets)

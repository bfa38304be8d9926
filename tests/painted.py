"""Scenes in which each object is painted with its own value, and a model that reads them back without a mistake."""

import json
import time
from pathlib import Path

import numpy as np
import pyogrio.raw
import rasterio
import shapely
from rasterio.transform import Affine
from scipy import ndimage

from mcsam_d2.imagery.settings import DEFAULT
from mcsam_d2.imagery.sizing import Sizing
from mcsam_d2.inference.detections import Found
from mcsam_d2.scenes.run import Prediction

UTM, NORTH_UP = "EPSG:32631", Affine(2, 0, 500_000, 0, -2, 5_000_000)
SEA = 1


class Perfect:
    """Any 8-bit value above `least` is an object. With `by_parts`, it cannot tell that parts of one belong together."""

    classes, pixel_settings, threshold, fingerprint = ((7, "ship"),), DEFAULT, 0.5, "perfect"

    def __init__(self, by_parts=False, least=SEA, sizing=None, pause_s=0):
        self.by_parts, self.least, self.sizing, self.pause_s = by_parts, least, sizing or Sizing(0, 1), pause_s
        self.seen = []

    def find(self, pixels, working_hw, threshold):
        self.seen.append((pixels.shape[:2], working_hw))
        time.sleep(self.pause_s)
        values, rows = pixels[..., 0], []
        for value in np.unique(values[values > self.least]):
            parts = ndimage.label(values == value, np.ones((3, 3)))[0] if self.by_parts else (values == value) * 1
            for number, (ys, xs) in enumerate(ndimage.find_objects(parts), 1):
                rows.append((value / 255, 0, parts[ys, xs] == number, xs.start, ys.start))
        return Found.of(rows)


def paint(size_hw, boxes_xyxy=(), dtype=np.uint8):
    values = np.full(size_hw, SEA, dtype)
    for number, (x0, y0, x1, y1) in enumerate(boxes_xyxy):
        values[y0:y1, x0:x1] = 250 - number % 200
    return values


def write_scene(path, values, transform=NORTH_UP, crs=UTM, **options):
    bands = np.atleast_3d(values).transpose(2, 0, 1)
    shape = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    with rasterio.open(path, "w", dtype=bands.dtype, transform=transform, crs=crs, **shape, **options) as file:
        file.write(bands)
    return path


def write_polygons(path, shapes, crs=UTM, layer=None, **columns):
    cells = [np.array(cells, object if any(isinstance(c, str) for c in cells) else None) for cells in columns.values()]
    kind = "Polygon" if Path(path).suffix == ".shp" else "Unknown"
    wkb = shapely.to_wkb(np.array(shapes, object))
    pyogrio.raw.write(path, wkb, cells, list(columns), layer=layer, crs=crs, geometry_type=kind)
    return path


def on_map(shapes, transform=NORTH_UP):
    return [shapely.affinity.affine_transform(shape, transform.to_shapely()) for shape in shapes]


def read_polygons(path, layer=None):
    """Each feature's columns, with its "shape" and "crs"."""
    if Path(path).suffix == ".geojson":
        features = json.loads(Path(path).read_text())["features"]
        return [feature["properties"] | {"shape": shapely.geometry.shape(feature["geometry"])} for feature in features]
    meta, _, shapes, columns = pyogrio.raw.read(path, layer=layer)
    names = ["shape", *meta["fields"]]
    rows = zip(shapely.from_wkb(shapes), *columns, strict=True)
    return [dict(zip(names, row, strict=True)) | {"crs": meta["crs"]} for row in rows]


def predicted(scenes, output, model=None, **options):
    Prediction(scenes, output, **{"preview": False, "overwrite": True} | options).run(model or Perfect())
    return read_polygons(output)


def same(shapes, expected, tolerance=1e-6):
    """The same shapes, in any order."""
    shapes = [shape["shape"] if isinstance(shape, dict) else shape for shape in shapes]
    gaps = shapely.hausdorff_distance(np.array(shapes, object)[:, None], np.array(expected, object))
    return len(shapes) == len(expected) and all((gaps.min(axis, initial=9e9) <= tolerance).all() for axis in (0, 1))

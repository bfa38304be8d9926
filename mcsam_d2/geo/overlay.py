"""Lay a layer's polygons over a scene."""

from pathlib import Path

import numpy as np
import shapely

from mcsam_d2.errors import InputError
from mcsam_d2.geo.layers import Layer
from mcsam_d2.geo.place import DEGREES, Place, parse_crs, reproject, transformer
from mcsam_d2.geo.shapes import Shape, only_polygons, polygonal, valid

_SET_CRS = "Set its true CRS in your GIS, and export it as a GeoPackage."
_PIECES = 64  # A straight edge in one CRS is curved in another, so an outline is cut into at least so many.
_GRID = 9


def in_pixels(layer: Layer, place: Place, scene: Path) -> np.ndarray:
    """Each shape's part that lies on the scene, in its pixels. It is empty where there is none."""
    shapes = layer.shapes
    if place.in_pixels:  # QGIS puts such an image below the x axis.
        below = len(shapes) and np.nanmean(shapely.get_coordinates(shapes)[:, 1]) < 0
        shapes = shapely.transform(shapes, lambda points: points * (1, -1 if below else 1))
    elif not place.crs:
        if layer.crs not in ("", DEGREES):
            raise InputError(f"{scene} has no CRS, so {layer.name} cannot be laid over it. Set one with gdal_edit.")
        shapes = valid(shapely.transform(shapes, place.to_pixels))
    else:
        shapes = _projected(layer, place, scene)
    return _clipped(shapes, place.frame)


def area_in_pixels(layer: Layer, place: Place, scene: Path) -> Shape:
    return only_polygons(shapely.union_all(in_pixels(layer, place, scene)))


def missed(layer: Layer, place: Place, scene: Path) -> InputError:
    """For a layer of which nothing lies on the scene."""
    if shapely.is_empty(layer.shapes).all():
        return InputError(f"{layer.name} holds no polygons. Draw some; points and lines do not count.")
    theirs = _extent(shapely.total_bounds(layer.shapes), "" if place.in_pixels else layer.crs)
    if place.in_pixels:
        return InputError(
            f"{layer.name} misses {scene}, which has no georeferencing: the polygons lie at {theirs}, and must be in "
            "its pixels. Georeference the image, or draw on it as it is."
        )
    ours = _extent(shapely.multipoints(_grid(place)).bounds, place.crs)
    return InputError(
        f"{layer.name} misses {scene}: the polygons lie at {theirs}, and the raster at {ours}. "
        "Check that the files belong together, and that each has its true CRS."
    )


def _extent(bounds: np.ndarray, crs: str) -> str:
    return "x {0:.7g} to {2:.7g}, y {1:.7g} to {3:.7g}".format(*bounds) + (f" in {parse_crs(crs).name}" if crs else "")


def _projected(layer: Layer, place: Place, scene: Path) -> np.ndarray:
    if not layer.crs:
        lacks = " (its .prj file is missing or damaged)" * layer.name.lower().endswith(".shp")
        raise InputError(f"{layer.name} has no CRS{lacks}, so it cannot be laid over {scene}. {_SET_CRS}")
    crs, shapes = parse_crs(layer.crs), layer.shapes
    if crs.is_geographic and (np.abs(shapely.get_coordinates(shapes)) > (720, 90.001)).any():
        raise InputError(
            f"{layer.name} has no usable CRS: it claims longitude and latitude, as GeoJSON does unless it says "
            f"otherwise, but its polygons lie at {_extent(shapely.total_bounds(shapes), '')}. {_SET_CRS}"
        )
    if not transformer(layer.crs, place.crs):
        raise InputError(
            f"{layer.name} has no usable CRS: {crs.name} cannot be converted to {parse_crs(place.crs).name}. {_SET_CRS}"
        )
    # Far from the scene, its projection gives nonsense.
    near_by = _clipped(shapes, (_degrees_round if crs.is_geographic else _boxes_round)(place, layer.crs))
    shapes = shapely.segmentize(near_by, np.maximum(shapely.length(near_by) / _PIECES, 1e-9))
    points, owners = shapely.get_coordinates(shapes, return_index=True)
    with np.errstate(invalid="ignore"):  # Rounding puts an outline that was traced along pixel edges back on them.
        points = place.to_pixels(reproject(points, layer.crs, place.crs)).round(4)
    lost = np.unique(owners[~np.isfinite(points).all(1)])
    shapes = shapely.set_coordinates(shapes, np.nan_to_num(points))
    shapes[lost] = shapely.Polygon()
    return valid(shapes)


def _grid(place: Place) -> np.ndarray:
    """Points all over the scene, row by row, on its map."""
    xs, ys = (np.linspace(0, side, _GRID) for side in place.size_hw[::-1])
    return place.to_map(np.stack(np.meshgrid(xs, ys), 2).reshape(-1, 2))


def _degrees_round(place: Place, crs: str) -> Shape:
    points, way = _grid(place), transformer(place.crs, crs)
    assert way is not None
    west, south, east, north = way.transform_bounds(*points.min(0), *points.max(0))
    east += 360 * (east < west)
    rim = 0.01 * max(east - west, north - south) * (east - west < 350)
    boxes = [shapely.box(west - rim + turn, south - rim, east + rim + turn, north + rim) for turn in (-360, 0, 360)]
    return shapely.union_all(boxes)


def _boxes_round(place: Place, crs: str) -> Shape:
    """One round each point of a grid. They stay small where the scene lies on a cut of the projection."""
    points = reproject(_grid(place), place.crs, crs)
    points[~np.isfinite(points).all(1)] = np.nan
    grid = np.pad((points @ (1, 1j)).reshape(_GRID, -1), 1, constant_values=np.nan)
    gaps = [[np.abs(grid - np.roll(grid, step, axis))[1:-1, 1:-1] for step in (1, -1)] for axis in (0, 1)]
    reach = np.fmax(*(np.fmin(*pair) for pair in gaps)).reshape(-1, 1)
    return shapely.union_all(shapely.box(*np.hstack([points - reach, points + reach]).T))  # NaN gives no box.


def _clipped(shapes: np.ndarray, region: Shape) -> np.ndarray:
    shapely.prepare(region)
    inside, meets = shapely.contains(region, shapes), shapely.intersects(region, shapes)
    shapes = np.where(meets, shapes, shapely.Polygon())
    shapes[meets & ~inside] = polygonal(shapely.intersection(shapes[meets & ~inside], region))
    return shapes

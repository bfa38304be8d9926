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
    ours = _extent(shapely.bounds(shapely.transform(place.frame, place.to_map)), place.crs)
    return InputError(
        f"{layer.name} misses {scene}: the polygons lie at {theirs}, and the raster at {ours}. "
        "Check that the files belong together, and that each has its true CRS."
    )


def _extent(bounds: np.ndarray, crs: str) -> str:
    return "x {0:.7g} to {2:.7g}, y {1:.7g} to {3:.7g}".format(*bounds) + (f" in {parse_crs(crs).name}" if crs else "")


def _projected(layer: Layer, place: Place, scene: Path) -> np.ndarray:
    if not layer.crs:
        lacks = " (its .prj file is missing)" * layer.name.lower().endswith(".shp")
        raise InputError(f"{layer.name} has no CRS{lacks}, so it cannot be laid over {scene}. {_SET_CRS}")
    crs, shapes = parse_crs(layer.crs), layer.shapes
    if crs.is_geographic and (np.abs(shapely.get_coordinates(shapes)) > (720, 90.001)).any():
        raise InputError(
            f"{layer.name} has no usable CRS: it claims longitude and latitude, as GeoJSON does unless it says "
            f"otherwise, but its polygons lie at {_extent(shapely.total_bounds(shapes), '')}. {_SET_CRS}"
        )
    if crs.equals(parse_crs(place.crs), ignore_axis_order=True) and not crs.is_geographic:
        outline = shapely.transform(shapely.segmentize(place.frame, place.frame.length / _PIECES), place.to_map)
        return _to_pixels(_clipped(shapes, outline.envelope.buffer(outline.length / 100).envelope), place, "")
    degrees = crs.geodetic_crs.to_wkt() if crs.geodetic_crs else ""
    if not (degrees and transformer(place.crs, degrees)):
        raise InputError(
            f"{layer.name} has no usable CRS: {crs.name} cannot be converted to {parse_crs(place.crs).name}. {_SET_CRS}"
        )
    if not crs.is_geographic:
        shapes = shapely.transform(_in_pieces(shapes), lambda points: reproject(points, layer.crs, degrees))
        shapes = _unwrapped(shapes)
    return _to_pixels(_clipped(shapes, _surroundings(place, degrees)), place, degrees)


def _unwrapped(shapes: np.ndarray) -> np.ndarray:
    """Those on the antimeridian run on past 180 degrees. Those that could not be converted become empty."""
    shapes[~np.isfinite(shapely.bounds(shapes)).all(1)] = shapely.Polygon()
    west, _, east, _ = shapely.bounds(shapes).T
    for index in np.flatnonzero(east - west > 180):
        points = shapely.get_coordinates(shapes[index])
        points[:, 0] = np.unwrap(points[:, 0], period=360)
        shapes[index] = shapely.set_coordinates(shapes[index], points)
    return valid(shapes)


def _surroundings(place: Place, degrees: str) -> Shape:
    """Boxes of longitude and latitude round the scene. Far from it, its projection gives nonsense."""
    outline = shapely.transform(shapely.segmentize(place.frame, place.frame.length / _PIECES), place.to_map)
    way = transformer(place.crs, degrees)
    assert way is not None
    west, south, east, north = way.transform_bounds(*outline.bounds)
    east += 360 * (east < west)
    rim = 0.01 * max(east - west, north - south) * (east - west < 350)
    boxes = [shapely.box(west - rim + turn, south - rim, east + rim + turn, north + rim) for turn in (-360, 0, 360)]
    return shapely.union_all(boxes)


def _in_pieces(shapes: np.ndarray) -> np.ndarray:
    return shapely.segmentize(shapes, np.maximum(shapely.length(shapes) / _PIECES, 1e-9))


def _to_pixels(shapes: np.ndarray, place: Place, crs: str) -> np.ndarray:
    def convert(points: np.ndarray) -> np.ndarray:
        return place.to_pixels(reproject(points, crs, place.crs) if crs else points)

    # Rounding puts an outline that was traced along pixel edges back on them.
    return valid(shapely.transform(_in_pieces(shapes), lambda points: convert(points).round(4)))


def _clipped(shapes: np.ndarray, region: Shape) -> np.ndarray:
    shapely.prepare(region)
    inside, meets = shapely.contains(region, shapes), shapely.intersects(region, shapes)
    shapes = np.where(meets, shapes, shapely.Polygon())
    shapes[meets & ~inside] = polygonal(shapely.intersection(shapes[meets & ~inside], region))
    return shapes

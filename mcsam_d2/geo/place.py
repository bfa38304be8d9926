"""A scene's place on Earth. Pixel coordinates are x, y from the top left corner of the top left pixel."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import pyproj
import shapely
from rasterio.control import GroundControlPoint
from rasterio.transform import Affine, GCPTransformer

from mcsam_d2.geo.shapes import centres, near, valid
from mcsam_d2.imagery.faults import unreadable
from mcsam_d2.imagery.photo import Photo, open_photo
from mcsam_d2.imagery.raster import open_raster, with_side_files

DEGREES = "EPSG:4326"
_EARTH = pyproj.Geod(ellps="WGS84")
_MOST_CONTROL_POINTS = 5000  # A spline's fit takes cubic time.
_STRAIGHT_PX = 64  # Edges are cut this short before a mapping that bends them.


class Place:
    """Pixels map to `crs` by a spline through control points, or else by an affine transform."""

    def __init__(
        self,
        size_hw: tuple[int, int],
        transform: Affine | None = None,
        crs: str = "",
        points: Sequence[GroundControlPoint] = (),
    ) -> None:
        self.size_hw, self.crs, self._points = size_hw, crs, points
        self.in_pixels = transform is None and not points
        self._matrix = np.reshape((transform or Affine.identity())[:6], (2, 3))

    @property
    def frame(self) -> shapely.Polygon:
        return shapely.box(0, 0, *self.size_hw[::-1])

    @cached_property
    def on_earth(self) -> bool:
        return bool(self.crs) and transformer(self.crs, DEGREES) is not None

    @cached_property
    def _spline(self) -> GCPTransformer:
        return GCPTransformer(self._points, tps=True)

    def to_map(self, points_xy: np.ndarray) -> np.ndarray:
        if self._points and len(points_xy):
            return np.column_stack(self._spline.xy(points_xy[:, 1], points_xy[:, 0], offset="ul"))
        return points_xy @ self._matrix[:, :2].T + self._matrix[:, 2]

    def to_pixels(self, points_xy: np.ndarray) -> np.ndarray:
        if self.crs and parse_crs(self.crs).is_geographic:
            middle = self.to_map(np.array([self.size_hw[::-1]]) / 2)[0, 0]
            whole_world = np.ptp(self.to_map(shapely.get_coordinates(self.frame))[:, 0]) > 180
            if not whole_world or abs(middle) > 90:
                points_xy = np.column_stack([near(points_xy[:, 0], middle), points_xy[:, 1]])
        if self._points and len(points_xy):
            return np.column_stack(self._spline.rowcol(*points_xy.T, op=np.positive)[::-1])
        return (points_xy - self._matrix[:, 2]) @ np.linalg.inv(self._matrix[:, :2]).T

    def to_degrees(self, points_xy: np.ndarray) -> np.ndarray:
        return reproject(self.to_map(points_xy), self.crs, DEGREES)

    def shapes_on_map(self, shapes: np.ndarray) -> np.ndarray:
        return valid(
            shapely.transform(shapely.segmentize(shapes, _STRAIGHT_PX) if self._points else shapes, self.to_map)
        )

    def shapes_in_degrees(self, shapes: np.ndarray) -> np.ndarray:
        """The longitudes of a shape on the antimeridian run on past 180."""
        shapes = shapely.segmentize(shapes, _STRAIGHT_PX)
        points, owners = shapely.get_coordinates(shapes, return_index=True)
        points = self.to_degrees(points)
        points[:, 0] = near(points[:, 0], near(self.to_degrees(centres(shapes))[:, 0], 0)[owners])
        return shapely.set_coordinates(shapes, points)

    def ground_frames(self, points_xy: np.ndarray) -> np.ndarray:
        """`(N, 2, 2)`: at each point, from a step in pixels to metres east and north. NaN off the Earth."""
        if not self.on_earth:
            return np.full((len(points_xy), 2, 2), np.nan)
        start, steps = self.to_degrees(points_xy), []
        for step in ((0.25, 0), (0, 0.25)):
            bearings, _, metres = _EARTH.inv(*start.T, *self.to_degrees(points_xy + step).T)
            steps.append(4 * metres * np.array([np.sin(np.radians(bearings)), np.cos(np.radians(bearings))]))
        return np.transpose(steps, (2, 1, 0))

    def resolution_m(self) -> tuple[float, float] | None:
        """The middle pixel's width and height on the ground."""
        across, down = np.linalg.norm(self.ground_frames(np.array([self.size_hw[::-1]]) / 2)[0], axis=0).tolist()
        return (across, down) if across > 0 and down > 0 else None


@lru_cache(256)
def parse_crs(crs: str) -> pyproj.CRS:
    return pyproj.CRS(crs)


@lru_cache(256)
def transformer(source: str, target: str) -> pyproj.Transformer | None:
    """None where there is no way, as from a building site's own grid."""
    if parse_crs(source) == parse_crs(target):
        return pyproj.Transformer.from_pipeline("+proj=noop")
    try:
        return pyproj.Transformer.from_crs(parse_crs(source), parse_crs(target), always_xy=True)
    except pyproj.exceptions.ProjError:
        return None


def reproject(points_xy: np.ndarray, source: str, target: str) -> np.ndarray:
    way = transformer(source, target)
    assert way is not None
    return np.column_stack(way.transform(points_xy[:, 0], points_xy[:, 1]))


def read_place(path: Path) -> Place:
    """From the file itself, a world file with its `.prj`, or an `.aux.xml`."""
    with open_photo(path) as photo, open_raster(path) as raster, with_side_files(path, raster.source) as source:
        size_hw = photo.size_hw if photo else (raster.height, raster.width)
        to_stored = _turn(photo, raster.height, raster.width) if photo and photo.is_turned else Affine.identity()
        if not source.transform.is_identity:
            if source.transform.is_degenerate or not np.isfinite(source.transform).all():
                raise unreadable(path, "its transform gives its pixels no size", "Georeference it again.")
            return Place(size_hw, source.transform @ to_stored, source.crs.to_wkt() if source.crs else _prj(path))
        points, crs = source.gcps
        if not points:
            return Place(size_hw)
        return Place(size_hw, None, crs.to_wkt() if crs else "", _control_points(path, points, crs, ~to_stored))


def _prj(path: Path) -> str:
    if not (file := path.with_suffix(".prj")).is_file():
        return ""
    try:
        return pyproj.CRS.from_wkt(file.read_text("utf-8-sig")).to_wkt()
    except (pyproj.exceptions.CRSError, UnicodeError) as error:
        raise unreadable(path, f"{file.name} holds no CRS as WKT", "Mend or remove that file.") from error


def _turn(photo: Photo, height: int, width: int) -> Affine:
    """From upright pixels to stored ones, which a GIS shows."""
    corners = photo.upright(np.array([[(0, 0), (width, 0)], [(0, height), (width, height)]]))
    across, down = (
        (corners[0, 1] - corners[0, 0]) / photo.size_hw[1],
        (corners[1, 0] - corners[0, 0]) / photo.size_hw[0],
    )
    return Affine(*np.column_stack([across, down, corners[0, 0]]).ravel())


def _control_points(path: Path, points: list, crs: pyproj.CRS | None, turn: Affine) -> list[GroundControlPoint]:
    table = np.array([(*(turn @ (point.col, point.row)), point.x, point.y) for point in points])
    table = table[np.sort(np.unique(table[:, :2], axis=0, return_index=True)[1])]
    if len(table) > _MOST_CONTROL_POINTS:
        raise unreadable(path, f"it has more than {_MOST_CONTROL_POINTS:,} control points", "Warp it with gdalwarp.")
    spread = (np.linalg.matrix_rank(part - part[0]) == 2 for part in np.hsplit(table, 2))
    if not (np.isfinite(table).all() and all(spread)):
        raise unreadable(path, "its control points lie on one line", "Give it three or more that do not.")
    if crs and crs.is_geographic and np.ptp(moved := near(table[:, 2], table[0, 2])) < 180:
        table[:, 2] = moved
    return [GroundControlPoint(row, column, x, y) for column, row, x, y in table.tolist()]

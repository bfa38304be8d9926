"""Write polygons with their columns, in batches. They are made valid, and a file appears only once it is whole."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import numpy as np
import pyogrio.errors
import pyogrio.raw
import shapely

from mcsam_d2.files import replacing, replacing_path
from mcsam_d2.geo.place import Place
from mcsam_d2.geo.shapes import cut_at_antimeridian, valid

# Takes a layer's name, shapes in a scene's pixels, that scene's place, and columns in which NaN is an empty cell.
Write = Callable[[str, np.ndarray, Place, Mapping[str, np.ndarray]], None]

_DECIMALS = 9  # Of a degree: a tenth of a millimetre.


@contextmanager
def geopackage(path: Path) -> Iterator[Write]:
    """In each scene's own CRS."""
    with replacing_path(path) as partial, TemporaryDirectory() as view:
        _remove_logs(partial)
        link = Path(view, "new.gpkg")  # pyogrio misreads a path with a "!" or a ";".
        link.symlink_to(partial.absolute())

        def write(layer: str, shapes: np.ndarray, place: Place, columns: Mapping[str, np.ndarray]) -> None:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "'crs' was not provided")
                    pyogrio.raw.write(
                        link,
                        shapely.to_wkb(place.shapes_on_map(shapes)),
                        list(columns.values()),
                        list(columns),
                        layer=layer,
                        driver="GPKG",
                        geometry_type="MultiPolygon",
                        promote_to_multi=True,
                        crs=place.crs or None,
                        append=partial.exists(),
                        dataset_options={"VERSION": "1.2"},  # Older GIS releases warn of a later one.
                    )
            except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
                raise OSError(f"Cannot write {path}: {error}") from error

        yield write
        _remove_logs(path)


def _remove_logs(path: Path) -> None:
    """SQLite would replay an earlier file's log into the new one."""
    for suffix in ("-wal", "-shm", "-journal"):
        Path(f"{path}{suffix}").unlink(missing_ok=True)


@contextmanager
def geojson(path: Path) -> Iterator[Write]:
    """As RFC 7946 asks: WGS 84, outer rings anticlockwise, cut at the antimeridian. Pixels stay pixels."""
    with replacing(path) as file:
        start = file.write(b'{"type": "FeatureCollection", "features": [')

        def write(layer: str, shapes: np.ndarray, place: Place, columns: Mapping[str, np.ndarray]) -> None:
            shapes = shapely.orient_polygons(valid(shapes) if place.in_pixels else _in_degrees(shapes, place))
            cells = zip(*(column.tolist() for column in columns.values()), strict=True)
            lines = []
            for text, row in zip(shapely.to_geojson(shapes), cells, strict=True):
                properties = dict(zip(columns, row, strict=True))
                feature = {"type": "Feature", "properties": properties, "geometry": msgspec.Raw(text)}
                lines.append(msgspec.json.encode(feature))
            if lines:
                file.write(b",\n"[file.tell() == start :] + b",\n".join(lines))

        yield write
        file.write(b"\n]}\n")


def _in_degrees(shapes: np.ndarray, place: Place) -> np.ndarray:
    shapes = valid(shapely.transform(place.shapes_in_degrees(shapes), lambda points: points.round(_DECIMALS)))
    for index in np.flatnonzero((np.abs(shapely.bounds(shapes)[:, ::2]) > 180).any(1)):
        shapes[index] = cut_at_antimeridian(shapes[index])
    return shapes

"""Read polygons and their columns from a GeoPackage, a Shapefile or GeoJSON."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import numpy as np
import pyogrio.errors
import pyogrio.raw
import pyproj
import shapely

from mcsam_d2.errors import InputError, some
from mcsam_d2.files import user_path
from mcsam_d2.geo.place import DEGREES, parse_crs
from mcsam_d2.geo.shapes import valid
from mcsam_d2.labels.files import read_json

# GDAL goes by content, and some other formats can name an address.
_FIRST_BYTES = {".gpkg": b"SQLite format 3\0", ".shp": b"\0\0\x27\x0a"}
_SHAPEFILE_PARTS = (".shp", ".shx", ".dbf", ".prj", ".cpg")
_EXPORT = "Export it again from your GIS."
_FAULTS = (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError, shapely.errors.ShapelyError)
_GEOMETRY_FAULTS = (ValueError, TypeError, LookupError, AttributeError, OverflowError, shapely.errors.ShapelyError)
_FARTHEST = 1e50  # GEOS multiplies coordinates, which must not overflow.


@dataclass
class Layer:
    name: str  # For messages.
    shapes: np.ndarray  # Valid. Empty for a feature that is no polygon.
    crs: str  # Empty if the file has none.
    columns: dict[str, list]  # Those that were not asked for may be empty. None is an empty cell.
    numbers: Sequence[int] = ()  # For messages: the features' ids in a GIS, or their places from 1 in GeoJSON.

    def column(self, name: str) -> list | None:
        """GIS tools ignore the case of a column's name."""
        alike = [key for key in self.columns if key.casefold() == name.casefold()]
        return self.columns[name if name in self.columns else alike[0]] if alike else None


def split_layer(text: str) -> tuple[Path, str]:
    """FILE or FILE.gpkg:LAYER, as an absolute path and a layer's name."""
    file, mark, layer = text, "", ""
    if (place := text.lower().rfind(".gpkg:")) >= 0:
        file, mark, layer = text[:place], text[place : place + 5], text[place + 6 :]
    return Path(os.path.abspath(user_path(file + mark))), layer  # noqa: PTH100


def read_layer(text: str, columns: Sequence[str] = ()) -> Layer:
    path, name = split_layer(text)
    if not path.is_file():
        raise InputError(f"{text} does not exist. Check the path.")
    wanted = {column.casefold() for column in columns}
    if path.suffix.lower() in (".geojson", ".json"):
        layer = _read_geojson(path, wanted)
    elif path.suffix.lower() in _FIRST_BYTES:
        layer = _read_with_gdal(path, name, wanted)
    else:
        remedy = "Unpack it." if path.suffix.lower() == ".zip" else "Export it as one of those."
        raise InputError(f"{text} is not a GeoPackage (.gpkg), GeoJSON (.geojson) or a Shapefile (.shp). {remedy}")
    shapes = np.where(shapely.is_missing(layer.shapes), shapely.Polygon(), layer.shapes)
    if not (np.abs(shapely.get_coordinates(shapes)) < _FARTHEST).all():
        raise InputError(f"{text} has a point that is not a number, or far off any map. Mend or delete its feature.")
    return replace(layer, name=text, shapes=valid(shapely.force_2d(shapes)))


class _Feature(msgspec.Struct):
    geometry: dict | None = None
    properties: dict[str, Any] | list | None = None  # PHP writes an empty object as a list.


class _GeoJson(_Feature):
    type: str = ""
    features: list[_Feature] = []
    coordinates: list | None = None
    crs: dict | None = None


def _read_geojson(path: Path, wanted: set[str]) -> Layer:
    """Not with GDAL, which would fetch a CRS that is given as a link."""
    content = read_json(path, _GeoJson, "GeoJSON", _EXPORT)
    if not content.type:
        raise InputError(f"{path} is not GeoJSON. Give polygons as GeoJSON, a GeoPackage or a Shapefile.")
    bare = _Feature({"type": content.type, "coordinates": content.coordinates}) if content.coordinates else content
    features = content.features if content.type == "FeatureCollection" else [bare]
    shapes = np.empty(len(features), object)
    for index, feature in enumerate(features):
        try:
            shapes[index] = shapely.geometry.shape(feature.geometry) if feature.geometry else None
        except _GEOMETRY_FAULTS as error:
            cause = f"its geometry is damaged ({error})"
            raise InputError(f"{path}, feature {index + 1}: {cause}. Mend or delete it.") from error
    rows = [feature.properties if isinstance(feature.properties, dict) else {} for feature in features]
    keys = dict.fromkeys(key for row in rows for key in row)  # In an export of tags, as many as there are rows.
    columns = {key: [row.get(key) for row in rows] if key.casefold() in wanted else [] for key in keys}
    try:
        named = content.crs["properties"] if content.crs else None
        crs = DEGREES if named is None else parse_crs(str(named.get("name") or named["code"])).to_wkt()
        return Layer(str(path), shapes, crs, columns, range(1, len(shapes) + 1))
    except (pyproj.exceptions.CRSError, KeyError, AttributeError) as error:
        raise InputError(f"{path} has no usable CRS: it says {content.crs}. Export it as a GeoPackage.") from error


def _read_with_gdal(path: Path, layer: str, wanted: set[str]) -> Layer:
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        if not file.read(16).startswith(_FIRST_BYTES[suffix]):
            raise InputError(f"{path} is damaged, or not the format that its name says. {_EXPORT}")
    parts, encoding = {suffix: path}, None
    if suffix == ".shp":
        parts = {file.suffix.lower(): file for file in path.parent.iterdir() if file.stem == path.stem}
        if lost := [f"{path.stem}{part}" for part in _SHAPEFILE_PARTS[:3] if part not in parts]:
            raise InputError(f"{path} lacks {some(lost)}. Keep all of a Shapefile's files together.")
        with parts[".dbf"].open("rb") as file:  # With no encoding named, Latin-1 would garble names without a word.
            encoding = None if ".cpg" in parts or any(file.read(30)[29:]) else "utf-8"
    with TemporaryDirectory() as view, warnings.catch_warnings():  # pyogrio misreads a path with a "!" or a ";".
        warnings.simplefilter("ignore")  # Such as that M values are dropped.
        for part in parts.keys() & {*_SHAPEFILE_PARTS, ".gpkg"}:
            Path(view, f"layer{part}").symlink_to(parts[part])
        try:
            link = Path(view, f"layer{suffix}")
            options: dict[str, Any] = {"layer": layer or _only_layer(path, link), "encoding": encoding}
            columns: dict[str, list] = {name: [] for name in pyogrio.read_info(link, **options)["fields"]}
            options |= {"columns": [name for name in columns if name.casefold() in wanted], "force_2d": True}
            meta, numbers, shapes, values = pyogrio.raw.read(link, return_fids=True, datetime_as_string=True, **options)
            shapes = shapely.from_wkb(shapes, on_invalid="fix")
        except UnicodeError as error:
            raise InputError(
                f"{path} has text that is not UTF-8. Put back its .cpg file, or export it again."
            ) from error
        except _FAULTS as error:
            remedy = "Check the layer's name, or export it again as two-dimensional polygons."
            raise InputError(f"Cannot read {path} ({str(error).replace(view, '')}). {remedy}") from error
    for name, cells in zip(meta["fields"], values, strict=True):
        columns[name] = [None if cell != cell else cell for cell in cells.tolist()]  # NaN is an empty one.
    crs = meta["crs"] if meta["crs"] and "Undefined" not in meta["crs"][:40] else ""  # GeoPackage's word for none.
    return Layer(str(path), shapes, crs, columns, numbers.tolist())


def _only_layer(path: Path, link: Path) -> str:
    kinds = {name: kind for name, kind in pyogrio.list_layers(link) if kind}
    names = [name for name, kind in kinds.items() if not ("Point" in kind or "Line" in kind)] or list(kinds)
    if not names:
        raise InputError(f"{path} holds no layer of polygons. {_EXPORT}")
    if names[1:]:
        raise InputError(f"{path} has the layers {some(names, 10)}. Name one, as in {path}:{names[0]}")
    return names[0]

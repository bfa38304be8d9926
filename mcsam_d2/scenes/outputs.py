"""The formats that predictions are written in."""

import json
import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely

from mcsam_d2.errors import InputError
from mcsam_d2.files import replacing
from mcsam_d2.geo.place import Place, parse_crs
from mcsam_d2.geo.shapes import valid
from mcsam_d2.geo.writing import geojson, geopackage
from mcsam_d2.imagery.pictures import save_picture
from mcsam_d2.imagery.read import read_image
from mcsam_d2.inference.detections import Classes, Detections, Found
from mcsam_d2.scenes.measures import measure
from mcsam_d2.scenes.outlines import outlines
from mcsam_d2.scenes.plan import Scene
from mcsam_d2.scenes.squaring import squared

logger = logging.getLogger(__name__)

Objects = Mapping[Scene, Iterable[Found]]
VECTOR_FORMATS = {".gpkg": geopackage, ".geojson": geojson}


@dataclass(frozen=True)
class Tidying:
    simplify_px: float = 0.0
    square: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.simplify_px <= 1000:
            raise InputError(f"--simplify is {self.simplify_px:g}. Use a distance in pixels, such as 1.")

    def __call__(self, shapes: np.ndarray, place: Place) -> np.ndarray:
        shapes = valid(shapes) if self.square or self.simplify_px else shapes  # Writing does it otherwise.
        shapes = squared(shapes, place) if self.square else shapes
        return shapely.simplify(shapes, self.simplify_px) if self.simplify_px else shapes


def write_vectors(path: Path, objects: Objects, names: Mapping[Path, str], classes: Classes, tidy: Tidying) -> None:
    class_names = np.array([name for _, name in classes], object)
    layers = _layer_names(path, [scene.place.crs for scene in objects])
    if len(set(layers.values())) > 1 and path.suffix.lower() == ".gpkg":
        logger.info("Each CRS has its own layer: %s", ", ".join(dict.fromkeys(layers.values())))
    with VECTOR_FORMATS[path.suffix.lower()](path) as write:
        for scene, batches in objects.items():
            name = names[scene.recipe.path].encode(errors="replace").decode()  # A file's name may be in any encoding.
            for found in batches:
                shapes = tidy(outlines(found), scene.place)
                columns = {
                    "class": class_names[found.class_indices],
                    "score": found.scores.astype(float).round(6),
                    **measure(shapes, scene.place),
                    "scene": np.full(len(found), name, object),
                }
                write(layers[scene.place.crs], shapes, scene.place, columns)


def _layer_names(path: Path, crss: list[str]) -> dict[str, str]:
    """By CRS. Two spellings of one share a layer."""
    stem = re.sub(r"^(?=\d|gpkg|sqlite_|rtree_|$)", "found_", re.sub(r"\W+", "_", path.stem), flags=re.IGNORECASE)
    firsts: dict[str, str] = {}
    for crs in dict.fromkeys(crss):
        alike = (other for other in firsts.values() if crs and other and parse_crs(crs) == parse_crs(other))
        firsts[crs] = next(alike, crs)
    distinct = list(dict.fromkeys(firsts.values()))
    if len(distinct) == 1:
        return dict.fromkeys(firsts, stem)
    codes = {
        crs: "_".join(parse_crs(crs).to_authority(min_confidence=100) or ()) if crs else "no_crs" for crs in distinct
    }
    return {crs: f"{stem}_{codes[first] or distinct.index(first) + 1}".lower() for crs, first in firsts.items()}


def write_coco_results(path: Path, objects: Objects, names: Mapping[Path, str], classes: Classes) -> None:
    """One detection to a line."""
    with replacing(path) as file:
        file.write(b"[")
        separator = "\n"
        for scene, batches in objects.items():
            image = scene.recipe.path
            for found in batches:
                for entry in found.coco_results(names[image], scene.place.size_hw, classes):
                    file.write((separator + json.dumps({"file_name": str(image), **entry})).encode())
                    separator = ",\n"
        file.write(b"\n]\n")


def write_picture(path: Path, scene: Scene, batches: Iterable[Found], classes: Classes) -> None:
    """At the image's own size, with each object's class and score."""
    image = read_image(scene.recipe.path, scene.recipe.settings)
    save_picture(Detections(**vars(Found.joined(list(batches))), classes=classes, image=image).draw(), path)

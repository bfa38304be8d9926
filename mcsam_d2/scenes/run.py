"""Predict many scenes into one output. A killed run continues, and a bad scene does not lose the others."""

import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mcsam_d2.errors import InputError, some
from mcsam_d2.geo.layers import read_layer, split_layer
from mcsam_d2.geo.overlay import area_in_pixels, missed
from mcsam_d2.geo.place import Place, read_place
from mcsam_d2.geo.shapes import Shape
from mcsam_d2.imagery.faults import BadImage
from mcsam_d2.imagery.raster import versions
from mcsam_d2.imagery.read import image_size
from mcsam_d2.imagery.sizing import MOST_WORKING_PIXELS
from mcsam_d2.inference.detections import Classes, Found
from mcsam_d2.inference.threshold import check_threshold
from mcsam_d2.labels.records import MOST_PIXELS as MOST_COCO_PIXELS
from mcsam_d2.scenes.journal import Journal, open_journal
from mcsam_d2.scenes.objects import objects_of
from mcsam_d2.scenes.outputs import VECTOR_FORMATS, Tidying, write_coco_results, write_picture, write_vectors
from mcsam_d2.scenes.paths import Destination, distinct_names, find_images
from mcsam_d2.scenes.plan import Scene, TileModel, Tiling, plan_scene
from mcsam_d2.scenes.preview import previewing, shrink_for
from mcsam_d2.scenes.progress import progress
from mcsam_d2.scenes.workers import Workers, work_here

logger = logging.getLogger(__name__)

_Path = str | os.PathLike[str]


def _place(image: Path, needed: bool) -> Place:
    try:
        return read_place(image)
    except BadImage:
        if needed:
            raise
        return Place(image_size(image))  # Results in pixels do not suffer from faulty georeferencing.


class Prediction:
    """Its arguments are those of `mcsam predict`. It checks all that needs no model, which takes a while to load."""

    def __init__(
        self,
        inputs: _Path | Sequence[_Path],
        output: _Path,
        *,
        threshold: float | None = None,
        area: _Path | None = None,
        tile: int | None = None,
        overlap: int | None = None,
        simplify: float = 0.0,
        square: bool = False,
        preview: bool | None = None,
        overwrite: bool = False,
    ) -> None:
        check_threshold(threshold or 0, "--threshold")
        self._threshold, self._overwrite = threshold, overwrite
        self._tiling, self._tidying = Tiling(tile, overlap), Tidying(simplify, square)
        inputs = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
        self._images = find_images([os.fspath(name) for name in inputs])
        self._to = Destination.of(os.fspath(output), self._images, preview)
        if (simplify or square) and self._to.suffix not in VECTOR_FORMATS:
            raise InputError(f"--simplify and --square shape polygons, and {output} has none. Use .gpkg or .geojson.")
        layer = None if area is None else read_layer(os.fspath(area))
        self._inputs = self._images + ([split_layer(layer.name)[0]] if layer else [])
        self._failures: dict[Path, InputError] = {}
        self._places: dict[Path, Place] = {}
        for image in self._images:
            with self._trying(image):
                self._places[image] = _place(image, needed=bool(layer) or self._to.suffix in VECTOR_FORMATS)
                self._inputs += [Path(file) for file, *_ in versions(image)]
        self._to.check(self._inputs, overwrite)
        self._areas: dict[Path, Shape] = {}
        any_on_earth = any(place.on_earth for place in self._places.values())
        for image, place in self._places.items():
            with self._trying(image):
                self._check_format(image, place, any_on_earth)
                if layer:
                    self._areas[image] = area_in_pixels(layer, place, image)
        unplaced = [image.name for image, place in self._places.items() if not place.on_earth]
        if unplaced and self._to.suffix in VECTOR_FORMATS:
            logger.info("No place on Earth is known for %s, so there are no sizes in metres.", some(unplaced))
        if layer and all(shape.is_empty for shape in self._areas.values()):
            first = next(iter(self._areas))
            raise missed(layer, self._places[first], first)

    def run(self, model: TileModel, workers: Workers | None = None) -> int:
        """Returns the number of objects. Once the output is written, any scene that failed raises an `InputError`."""
        scenes = self._plan(model)
        with open_journal(self._to.journal) as journal:
            work = {scene: journal.left(scene) for scene in scenes}
            with progress(sum(len(scene.tiles) for scene in scenes), sum(map(len, work.values()))) as advance:
                for scene, outcome in workers.work(model, work) if workers else work_here(model, work):
                    if isinstance(outcome, BadImage):
                        self._fail(scene.recipe.path, outcome)
                    else:
                        journal.add(scene, outcome)
                        advance()
            self._to.check(self._inputs, self._overwrite)  # Hours may have passed.
            count = self._write([s for s in scenes if s.recipe.path not in self._failures], journal, model.classes)
        logger.info("The results are in %s", self._to.path)
        if self._failures:
            tally, first = f"{len(self._failures)} of {len(self._images)}", next(iter(self._failures.values()))
            raise InputError(f"{tally} images failed; the others' results are written. {first}")
        return count

    def _check_format(self, image: Path, place: Place, any_on_earth: bool) -> None:
        if self._to.suffix == ".json" and place.size_hw[0] * place.size_hw[1] > MOST_COCO_PIXELS:
            raise InputError(f"{image} has more pixels than COCO's masks hold, {MOST_COCO_PIXELS:,}. Use .gpkg.")
        if self._to.suffix == ".geojson" and not place.on_earth and (any_on_earth or not place.in_pixels):
            raise InputError(f"{image} has no CRS that gives longitude and latitude, as this GeoJSON needs. Use .gpkg.")

    def _plan(self, model: TileModel) -> list[Scene]:
        threshold, scenes = model.threshold if self._threshold is None else self._threshold, []
        logger.info("Looking for objects that score %g or more", threshold)
        for image in (image for image in self._images if image not in self._failures):
            place = self._places[image]
            drawn_whole = self._to.is_pictures and place.size_hw[0] * place.size_hw[1] <= MOST_WORKING_PIXELS
            shrink = shrink_for(place.size_hw) if image in self._to.pictures and not drawn_whole else 0
            with self._trying(image):
                scenes.append(plan_scene(image, place, model, threshold, self._tiling, self._areas.get(image), shrink))
        scale = " by ".join(dict.fromkeys(f"{factor:.3g}" for factor in scenes[0].recipe.factors_xy))
        logger.info("%s is seen at a scale of %s", scenes[0].recipe.path, scale)
        return scenes

    def _write(self, scenes: list[Scene], journal: Journal, classes: Classes) -> int:
        counts = []

        def objects(scene: Scene) -> Iterator[Found]:
            image, count = scene.recipe.path, 0
            batches: Iterable[Found] = objects_of(scene, journal.results(scene))
            if scene.recipe.shrink:
                batches = previewing(self._to.pictures[image], scene, journal.results(scene), batches, classes)
            for found in batches:
                count += len(found)
                yield found
            logger.info("%s: found %d", image, count)
            counts.append(count)

        found = {scene: objects(scene) for scene in scenes}
        names = distinct_names(self._images, [image.name for image in self._images])
        if self._to.suffix in VECTOR_FORMATS:
            write_vectors(self._to.path, found, names, classes, self._tidying)
        elif self._to.suffix == ".json":
            write_coco_results(self._to.path, found, names, classes)
        for scene, batches in found.items() if self._to.is_pictures else ():
            if scene.recipe.shrink:  # Too large to draw whole, so its preview is the picture.
                deque(batches, 0)
            else:
                write_picture(self._to.pictures[scene.recipe.path], scene, batches, classes)
        return sum(counts)

    @contextmanager
    def _trying(self, image: Path) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._fail(image, error)

    def _fail(self, image: Path, error: InputError) -> None:
        if image not in self._failures and self._images[1:]:
            logger.warning("Skipped: %s", error)
        self._failures.setdefault(image, error.with_traceback(None))  # The traceback would keep its pixels alive.
        if len(self._failures) == len(self._images):
            raise InputError(f"{error} No image could be used." if self._images[1:] else str(error))

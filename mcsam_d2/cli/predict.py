"""`mcsam predict`: find the objects in images, as COCO results or pictures."""

import argparse
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from mcsam_d2 import models
from mcsam_d2.cli.options import add_opts_argument, add_pixel_arguments, pixel_pairs_of, user_path
from mcsam_d2.errors import InputError
from mcsam_d2.inference.threshold import check_threshold

if TYPE_CHECKING:
    from mcsam_d2.inference.batch import Results
    from mcsam_d2.inference.predictor import Predictor

logger = logging.getLogger(__name__)

_VECTOR_SUFFIXES = (".gpkg", ".geojson", ".shp")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s INPUT... --model MODEL --output PATH [options]"
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="images, folders or quoted globs")
    parser.add_argument(
        "--model", required=True, help=f"{', '.join(models.NAMES)}, a .safetensors file or a training folder"
    )
    parser.add_argument(
        "--output",
        required=True,
        metavar="PATH",
        help="FILE.json for COCO results, FILE.png for a picture of one image, or a folder for a picture of each",
    )
    parser.add_argument("--threshold", type=float, metavar="T", help="the least score; default: the model's own")
    parser.add_argument("--overwrite", action="store_true", help="replace an output that exists")
    add_opts_argument(parser)
    add_pixel_arguments(parser, "By default, as the model was trained.")


def run(args: argparse.Namespace) -> None:
    from mcsam_d2.inference.batch import predict_files
    from mcsam_d2.inference.paths import find_images

    check_threshold(args.threshold or 0, "--threshold")
    pairs = [*pixel_pairs_of(args), *args.opts]
    images = find_images(args.inputs)
    write = _writer(args.output, images, args.overwrite)

    def load() -> "Predictor":
        from mcsam_d2.engine.restore import restore_predictor

        predictor = restore_predictor(args.model, pairs)
        if args.threshold is not None:
            predictor.threshold = args.threshold
        scale = f", at a scale of {predictor.scale:g}" if predictor.scale else ""
        logger.info("Looking for objects that score %g or more%s", predictor.threshold, scale)
        return predictor

    predict_files(images, load, write)
    logger.info("The results are in %s", args.output)


def _writer(text: str, images: list[Path], overwrite: bool) -> Callable[["Results"], None]:
    """Checks the output, and writes nothing yet."""
    from mcsam_d2.inference.batch import write_coco_results, write_pictures
    from mcsam_d2.inference.paths import check_outputs, distinct_names, picture_paths

    output = user_path(text)
    suffix = "" if text.endswith("/") or output.is_dir() else output.suffix.lower()
    if suffix == ".json":
        check_outputs([output], images, overwrite)
        return partial(write_coco_results, output, distinct_names(images, [image.name for image in images]))
    if suffix in _VECTOR_SUFFIXES:
        raise InputError(f"Cannot write {output}: vector formats are not supported. Use .json, .png or a folder.")
    if suffix not in ("", ".png"):
        raise InputError(f"Cannot write {output}: {suffix} is no output format. Use .json, .png, or a folder/.")
    if suffix and images[1:]:
        raise InputError(f"{output} can show one image, and there are {len(images)}. Name a folder for --output.")
    pictures = {images[0]: output} if suffix else picture_paths(images, output)
    check_outputs(pictures.values(), images, overwrite)
    return partial(write_pictures, pictures)

"""What `mcsam train` picks from the machine and the data. It changes no key that the user has set."""

import logging
import math
from collections import defaultdict
from collections.abc import Collection

import numpy as np
from detectron2.config import CfgNode

from mcsam_d2.config import object_limit
from mcsam_d2.data.catalog import box_xywh, objects
from mcsam_d2.data.division import Division
from mcsam_d2.data.loader import scale_for
from mcsam_d2.engine.settings import apply
from mcsam_d2.imagery.sizing import MOST_WORKING_PIXELS

logger = logging.getLogger(__name__)

# What a GPU changes in the two fast recipes, whose own values suit a CPU.
ON_A_GPU = {
    "INPUT.CROP_SIZE": 448,
    "INPUT.CELL_SIZE": 128,
    "SOLVER.IMS_PER_BATCH": 8,
}

_MOST_CROP_GROWTH = 2  # Of its side. A step then takes four times as long.
_LEAST_SCALE_SHARE = 0.5  # Of the scale that suits the median object, which is given up so that large ones fit.
_MOST_QUERIES = 100_000


def choose_for_machine(cfg: CfgNode, typed: Collection[str]) -> None:
    if cfg.MODEL.DEVICE == "cuda" and cfg.INPUT.CROP_SIZE:
        apply(cfg, {key: value for key, value in ON_A_GPU.items() if key not in typed}, "the choices for a GPU")


def choose_for_data(cfg: CfgNode, data: Division, typed: Collection[str]) -> None:
    if not cfg.INPUT.IMAGE_SIZE:
        _choose_scale_and_crop(cfg, data, crop_may_grow="INPUT.CROP_SIZE" not in typed)
    needed = most_objects(data.train.records + data.val.records)
    # A trained model has weights for each learned query, so their number is fixed.
    if needed > object_limit(cfg) and "MODEL.MASK2FORMER.NUM_QUERIES" not in typed and not cfg.MODEL.WEIGHTS:
        cfg.MODEL.MASK2FORMER.NUM_QUERIES = min(_round_up(needed, 50), _MOST_QUERIES)


def _choose_scale_and_crop(cfg: CfgNode, data: Division, crop_may_grow: bool) -> None:
    options, large_px = cfg.INPUT, large_side_px(data.train.records)
    most_crop_px = options.CROP_SIZE * (_MOST_CROP_GROWTH if crop_may_grow else 1)
    if not options.SCALE:
        scale = scale_for(data.train.records, options.OBJECT_SIZE)
        if options.CROP_SIZE:
            scale = min(scale, max(most_crop_px / large_px, _LEAST_SCALE_SHARE * scale))
        scored_whole = [] if data.val.survey else data.val.records
        most_pixels = max((record["height"] * record["width"] for record in scored_whole), default=1)
        if (whole := math.sqrt(MOST_WORKING_PIXELS / most_pixels)) < scale:
            logger.warning(
                "A scale of %.2f would suit the objects, but images are scored whole, and the largest allows %.2f. "
                "Cut them into tiles for a better model.",
                *(scale, whole),
            )
        options.SCALE = math.floor(100 * min(scale, whole) + 1e-9) / 100
    if options.CROP_SIZE:
        needed_px = _round_up(large_px * options.SCALE, 32)
        options.CROP_SIZE = min(max(options.CROP_SIZE, needed_px), most_crop_px)
        if large_px * options.SCALE > options.CROP_SIZE:
            logger.warning(
                "Large objects will be %.0f px long, and crops of %d px show only parts of them. "
                "If they matter most, raise INPUT.CROP_SIZE or lower --scale.",
                *(large_px * options.SCALE, options.CROP_SIZE),
            )


def large_side_px(records: list[dict]) -> float:
    """The longer side that 98% of all objects stay within, and three quarters of every class."""
    sides = defaultdict(list)
    for annotation in (annotation for record in records for annotation in objects(record)):
        sides[annotation["category_id"]].append(max(box_xywh(annotation)[2:]))
    overall = np.percentile(np.concatenate(list(sides.values())), 98)
    return float(max(1, overall, *(np.percentile(own, 75) for own in sides.values())))


def most_objects(records: list[dict]) -> int:
    return max(len(objects(record)) + len(record.get("neighbours", ())) for record in records)


def _round_up(value: float, unit: int) -> int:
    return unit * math.ceil(value / unit)

"""Validation ground: choosing it, keeping training off it, and saving it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely

from mcsam_d2.data.surveys.survey import Survey
from mcsam_d2.data.surveys.windows import box_centres
from mcsam_d2.geo.layers import Layer
from mcsam_d2.geo.overlay import area_in_pixels
from mcsam_d2.geo.writing import geopackage

_SHARE = 0.2


def hold_out(survey: Survey) -> Survey | None:
    """The ground beyond a straight cut, with about a fifth of the objects. None if it cannot be spared.

    Of the four sides, it takes the one with the most classes, as long as half of every class stays for training.
    """
    middles, kinds = box_centres(survey.objects.boxes_xyxy), survey.objects.class_indices
    wanted, totals, cuts = round(_SHARE * len(kinds)), np.bincount(kinds), []
    for axis, sign in ((0, 1), (1, 1), (0, -1), (1, -1)) if wanted else ():
        places = np.sort(sign * middles[:, axis])
        cut = round((places[-wanted] + places[-wanted - 1]) / 2)
        taken = np.bincount(kinds[sign * middles[:, axis] > cut], minlength=len(totals))
        # A class of which all would go could never be learned.
        if taken.any() and (taken < totals)[totals > 0].all():
            merit = ((2 * taken <= totals).all(), np.count_nonzero(taken), places[-wanted] - places[-wanted - 1])
            cuts.append((merit, axis, sign, sign * cut))
    if not cuts:
        return None
    _, axis, sign, cut = max(cuts)
    bounds = list(survey.place.frame.bounds)
    bounds[axis if sign > 0 else axis + 2] = cut
    held_out = replace(survey.within(shapely.box(*bounds)), problems=())
    return held_out if 0 < len(held_out.objects) < len(kinds) else None


def kept_off(train: Survey, val: Survey) -> Survey:
    """Without the validation ground, even where that was given on another raster of the same place."""
    ground = val.ground
    if not train.path.samefile(val.path):
        if not (train.place.on_earth and val.place.on_earth):
            return train
        on_map = val.place.shapes_on_map(np.array([ground]))
        ground = area_in_pixels(Layer(val.source.labels, on_map, val.place.crs, {}), train.place, train.path)
    return train if ground.is_empty else train.hiding(ground)


def save_ground(survey: Survey, path: Path) -> None:
    with geopackage(path) as write:
        write(path.stem, np.array([survey.ground]), survey.place, {})

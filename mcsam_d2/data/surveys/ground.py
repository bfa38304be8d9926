"""Validation ground: choosing it, keeping training off it, and saving it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely

from mcsam_d2.data.surveys.survey import Survey
from mcsam_d2.data.surveys.windows import box_centres
from mcsam_d2.geo.layers import Layer
from mcsam_d2.geo.overlay import area_in_pixels
from mcsam_d2.geo.shapes import Shape
from mcsam_d2.geo.writing import geopackage

_SHARE = 0.2
_SIDES = ((0, 1), (1, 1), (0, -1), (1, -1))  # As an axis and a direction along it.
_FAR_PX = 1 << 31


def hold_out(survey: Survey) -> Survey | None:
    """The ground beyond a straight cut, with about a fifth of the objects. None if it cannot be spared.

    Of the four sides, it takes the one with the most classes, as long as most of each class and of the ground stays.
    """
    middles, kinds = box_centres(survey.objects.boxes_xyxy), survey.objects.class_indices
    wanted, totals, cuts = round(_SHARE * len(kinds)), np.bincount(kinds), []
    for axis, sign in _SIDES if wanted else ():
        before, after = np.sort(sign * middles[:, axis])[[-wanted - 1, -wanted]]
        cut = round((before + after) / 2)
        taken = np.bincount(kinds[sign * middles[:, axis] > cut], minlength=len(totals))
        if taken.any() and (taken < totals)[totals > 0].all():  # A class of which all went could never be learned.
            side = _beyond(axis, sign, sign * cut)
            share = _ground_share(survey, side)
            stays = (share <= 0.5, (2 * taken <= totals).all())
            cuts.append(((*stays, np.count_nonzero(taken), -round(abs(share - _SHARE), 1), after - before), side))
    if not cuts:
        return None
    area = max(cuts, key=lambda cut: cut[0])[1]
    if (share := _ground_share(survey, area)) < _SHARE / 2:  # False alarms would go unnoticed.
        area = area.union(_empty_strip(survey, _SHARE - share))
    held_out = replace(survey.within(area), problems=())
    return held_out if 0 < len(held_out.objects) < len(kinds) else None


def _empty_strip(survey: Survey, share: float) -> Shape:
    """The side with the most ground that has no object, up to a share of the ground's width or height."""
    bounds, strips = np.reshape(survey.ground.bounds, (2, 2)), []
    for axis, sign in _SIDES:
        last = (sign * survey.objects.boxes_xyxy[:, axis::2]).max() + survey.typical_px
        start = (sign * bounds[:, axis]).max() - share * np.ptp(bounds[:, axis])
        strips.append(_beyond(axis, sign, sign * round(max(last, start))))
    return max(strips, key=lambda strip: _ground_share(survey, strip))


def _beyond(axis: int, sign: int, place: int) -> Shape:
    bounds = [-_FAR_PX, -_FAR_PX, _FAR_PX, _FAR_PX]
    bounds[axis if sign > 0 else axis + 2] = place
    return shapely.box(*bounds)


def _ground_share(survey: Survey, area: Shape) -> float:
    return survey.ground.intersection(area).area / survey.ground.area


def kept_off(train: Survey, val: Survey) -> Survey:
    """Without the validation ground, even where that was given on another raster of the same place."""
    ground = val.ground
    if not train.path.samefile(val.path):
        one, other = train.place, val.place
        if one.in_pixels or other.in_pixels or not (one.crs == other.crs or (one.on_earth and other.on_earth)):
            return train
        on_map = val.place.shapes_on_map(np.array([ground]))
        ground = area_in_pixels(Layer(val.source.labels, on_map, val.place.crs, {}), train.place, train.path)
    return train if ground.is_empty else train.hiding(ground)


def save_ground(survey: Survey, path: Path) -> None:
    with geopackage(path) as write:
        write(path.stem, np.array([survey.ground]), survey.place, {})

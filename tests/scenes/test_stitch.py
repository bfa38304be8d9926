from dataclasses import replace

import cv2
import numpy as np
import pytest
import rasterio.features
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from mcsam_d2.geo.shapes import valid
from mcsam_d2.inference.detections import Found
from mcsam_d2.scenes.outlines import outlines
from mcsam_d2.scenes.stitch import stitch
from mcsam_d2.scenes.tiles import LEAST_OVERLAP_PX, cut_tiles
from painted import Perfect, paint

seeded = settings(derandomize=True, deadline=None, max_examples=120)


def stitched(values, tile, overlap, find):
    def results():
        for part in cut_tiles(values.shape[::-1], tile, overlap):
            x0, y0, x1, y1 = part.box
            found = find(values[y0:y1, x0:x1, None], part)
            yield part, replace(found, boxes_xyxy=found.boxes_xyxy + (x0, y0) * 2)

    return Found.joined(list(stitch(results(), values.shape)))


def listed(found, shift=(0, 0)):
    rows = zip((found.boxes_xyxy - shift * 2).tolist(), found.scores.tolist(), found.masks, strict=True)
    return sorted((box, score, mask.tobytes()) for box, score, mask in rows)


def finder(model):
    return lambda pixels, _: model.find(pixels, None, 0)


def tangle(seed):
    """Connected objects that touch, nest, wind and meet at corners: rings, lines, blocks and specks."""
    rng = np.random.default_rng(seed)
    values = np.zeros(rng.integers(30, 110, 2), np.uint8)
    for value in range(1, 13):
        points = rng.integers(-5, 115, (4, 2))
        if value % 3 == 0:
            cv2.polylines(values, [points], False, value, int(rng.integers(1, 4)))
        elif value % 3 == 1:
            cv2.circle(values, points[0].tolist(), int(rng.integers(1, 45)), value, int(rng.choice([-1, 1, 5])))
        else:
            cv2.rectangle(values, points[0].tolist(), (points[0] + rng.integers(0, 30, 2)).tolist(), value, -1)
    numbers = np.zeros(values.shape, int)
    for value in range(1, 13):
        parts = ndimage.label(values == value, np.ones((3, 3)))[0]
        numbers += (parts + max(numbers.max(), 1)) * (parts > 0)
    return numbers


@seeded
@given(st.integers(0, 1 << 30), st.tuples(*[st.integers(16, 70)] * 2), st.data(), st.booleans())
def test_the_objects_do_not_depend_on_tile_offset_or_overlap(seed, tile, data, by_parts):
    values, model = tangle(seed), Perfect(by_parts)
    overlap = tuple(data.draw(st.integers(LEAST_OVERLAP_PX, side // 2)) for side in tile)
    x, y = data.draw(st.tuples(*[st.integers(0, 20)] * 2))
    found = stitched(np.pad(values, ((y, 0), (x, 0))), tile, overlap, finder(model))
    assert listed(found, (x, y)) == listed(model.find(values[..., None], None, 0))


@seeded
@given(st.integers(1, 400), st.integers(16, 100), st.data())
def test_cores_cover_a_scene_once_and_tiles_keep_their_size_and_overlap(side, tile, data):
    overlap = data.draw(st.integers(LEAST_OVERLAP_PX, tile // 2))
    tiles = cut_tiles((side, 1), (tile, tile), (overlap, overlap))
    assert [x for part in tiles for x in range(part.core[0], part.core[2])] == list(range(side))
    assert all(0 <= part.box[0] < part.box[2] <= min(side, part.box[0] + tile) for part in tiles)
    assert all(tiles[i].box[2] - tiles[i + 1].box[0] == overlap for i in range(len(tiles) - 1))


@pytest.mark.parametrize("x", range(20, 50, 3))
def test_parts_of_one_object_stay_together_if_their_gap_is_under_half_the_overlap(x):
    values = paint((30, 72))
    values[5:20, x - 15 : x] = values[8:25, x + 3 : x + 20] = 9
    assert len(stitched(values, (40, 40), (8, 8), finder(Perfect()))) == 1


def test_a_roof_on_a_corner_a_long_one_and_two_slanted_ships_are_four_objects():
    values = paint((184, 184), [(80, 80, 104, 104), (4, 4, 180, 20)])
    for value, x in ((50, 20), (60, 29)):
        cv2.line(values, (x, 60), (x + 40, 130), value, 5)
    found = stitched(values, (100, 100), (16, 16), finder(Perfect(by_parts=True)))
    assert sorted(mask.sum() for mask in found.masks) == sorted(np.unique_counts(values[values > 1]).counts)


# Two tiles, 0 to 60 and 40 to 100, whose cores meet at 50. Each lists the spans in which it sees an object.
@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ([(30, 56)], [(40, 57)], [(30, 56)]),  # The tile that sees it whole has the say.
        ([(30, 60)], [(40, 75)], [(30, 75)]),
        ([(30, 56)], [], [(30, 56)]),  # Missed by the other tile.
        ([(42, 50)], [(42, 52)], [(42, 50)]),  # Only one has it cross the seam.
        ([(44, 60)], [(44, 57), (57, 70)], [(44, 57), (57, 70)]),  # Cut neighbours that one tile takes for one.
        ([(20, 51), (51, 60)], [(40, 51), (51, 80)], [(20, 51), (51, 80)]),
    ],
)
def test_tiles_that_disagree_give_each_object_once(left, right, expected):
    def find(_, tile):
        spans = (left, right)[tile.column]
        return Found.of([(0.9, 0, np.ones((9, b - a), bool), a - tile.box[0], 3) for a, b in spans])

    found = stitched(paint((20, 100)), (60, 60), (20, 20), find)
    assert sorted(map(tuple, found.boxes_xyxy[:, ::2].tolist())) == expected


def test_tiles_that_differ_on_the_class_give_one_object():
    def find(_, tile):
        return Found.of([(0.9, tile.column, np.ones((9, 55 - 5 * tile.column), bool), 5 - 5 * tile.column, 3)])

    found = stitched(paint((20, 100)), (60, 60), (20, 20), find)
    assert (found.boxes_xyxy.tolist(), found.class_indices.tolist()) == ([[5, 3, 90, 12]], [0])


@seeded
@given(st.integers(0, 1 << 30), st.floats(0.2, 0.95))
def test_outlines_are_valid_and_equal_gdals(seed, density):
    rng = np.random.default_rng(seed)
    masks = [rng.random(rng.integers(1, 14, 2)) < density for _ in range(3)]
    for mask, shape in zip(masks, valid(outlines(Found.of([(1, 0, mask, 5, 70) for mask in masks]))), strict=True):
        parts = [shapely.geometry.shape(part) for part, _ in rasterio.features.shapes(mask.view(np.uint8), mask)]
        assert shape.is_valid
        assert shape.area == mask.sum()
        assert not mask.any() or shape.equals(shapely.affinity.translate(shapely.union_all(parts), 5, 70))

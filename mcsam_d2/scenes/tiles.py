"""Overlapping tiles. Boxes are x0, y0, x1, y1 in the scene's pixels."""

from itertools import pairwise, product
from typing import NamedTuple

Box = tuple[int, int, int, int]
LEAST_OVERLAP_PX = 2  # Each tile then sees a pixel past its core, which is all that a connected object needs.


class Tile(NamedTuple):
    row: int
    column: int
    box: Box
    core: Box  # What it answers for. The cores meet in the middle of the overlaps, and cover the scene once.

    @property
    def window(self) -> tuple[int, int, int, int]:
        """x, y, width, height."""
        x0, y0, x1, y1 = self.box
        return x0, y0, x1 - x0, y1 - y0


def tile_count(side_px: int, tile_px: int, overlap_px: int) -> int:
    return max(1, -(-(side_px - overlap_px) // (tile_px - overlap_px)))


def cut_tiles(size_xy: tuple[int, int], tile_xy: tuple[int, int], overlap_xy: tuple[int, int]) -> list[Tile]:
    """Row by row. They are all of about one size, up to `tile_xy`, so none is a sliver and none repeats another."""
    columns, rows = (_spans(*sizes) for sizes in zip(size_xy, tile_xy, overlap_xy, strict=True))
    return [
        Tile(row, column, (x[0], y[0], x[1], y[1]), (x[2], y[2], x[3], y[3]))
        for (row, y), (column, x) in product(enumerate(rows), enumerate(columns))
    ]


def _spans(side_px: int, tile_px: int, overlap_px: int) -> list[tuple[int, int, int, int]]:
    """The start and stop of each tile, then of its core."""
    count = tile_count(side_px, tile_px, overlap_px)
    starts = [index * (side_px - overlap_px) // count for index in range(count + 1)]
    seams = [0, *(start + overlap_px // 2 for start in starts[1:-1]), side_px]
    return [(a, b + overlap_px, *core) for (a, b), core in zip(pairwise(starts), pairwise(seams), strict=True)]

"""A picture of a whole scene with what was found in it, whatever its size."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw

from mcsam_d2.imagery.pictures import save_picture
from mcsam_d2.inference.detections import Classes, Found
from mcsam_d2.inference.draw import class_colour, label_font
from mcsam_d2.scenes.finding import Result
from mcsam_d2.scenes.plan import Scene

_MOST_SIDE_PX = 1600
_LEAST_OUTLINED_PX = 6  # A smaller object gets its box.
_LINE_PX, _LEAST_WIDTH_PX, _MOST_LINES = 18, 320, 20


def shrink_for(size_hw: tuple[int, int]) -> int:
    return -(-max(size_hw) // _MOST_SIDE_PX)


def previewing(
    path: Path, scene: Scene, results: Iterable[Result], objects: Iterable[Found], classes: Classes
) -> Iterator[Found]:
    """Pass the objects on, and save the picture after the last. Ground that was not searched is black."""
    shrink = scene.recipe.shrink
    canvas = np.zeros((*(-(-side // shrink) for side in scene.place.size_hw), 3), np.uint8)
    for tile, _, thumbnail in results:
        if thumbnail:
            x0, y0, x1, y1 = (-(-edge // shrink) for edge in tile.core)
            canvas[y0:y1, x0:x1] = np.asarray(cv2.imdecode(np.frombuffer(thumbnail, np.uint8), cv2.IMREAD_COLOR))
    counts: Counter[int] = Counter()
    colours = [class_colour(kind) for kind in range(len(classes))]
    for found in objects:
        counts.update(found.class_indices.tolist())
        boxes = np.hstack([found.boxes_xyxy[:, :2] // shrink, -(-found.boxes_xyxy[:, 2:] // shrink)]).tolist()
        for (x0, y0, x1, y1), mask, kind in zip(boxes, found.masks, found.class_indices.tolist(), strict=True):
            small = mask[::shrink, ::shrink]
            if max(small.shape) < _LEAST_OUTLINED_PX or not small.any():
                cv2.rectangle(canvas, (x0, y0), (x1, y1), colours[kind])
            else:
                rings = cv2.findContours(
                    small.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=(x0, y0)
                )
                cv2.polylines(canvas, rings[0], True, colours[kind])
        yield found
    lines = [(f"{classes[kind][1]}: {count:,}", colours[kind]) for kind, count in counts.most_common(_MOST_LINES)]
    save_picture(_captioned(canvas, lines or [("Nothing found", (255, 255, 255))]), path)


def _captioned(canvas: np.ndarray, lines: list[tuple[str, tuple[int, ...]]]) -> Image.Image:
    height, width = canvas.shape[:2]
    picture = Image.fromarray(canvas).crop((0, 0, max(width, _LEAST_WIDTH_PX), height + len(lines) * _LINE_PX + 4))
    pen, font = ImageDraw.Draw(picture), label_font(13)
    for index, (text, colour) in enumerate(lines):
        pen.text((4, height + 3 + index * _LINE_PX), text, colour, font)
    return picture

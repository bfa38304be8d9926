"""Pictures of false alarms, misses and poor outlines, in the colours of the MC-SAM SEG paper's Fig. 7."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw

from mcsam_d2.evaluation.scoring import Scores
from mcsam_d2.evaluation.tables import FALSE_ALARM, Objects
from mcsam_d2.imagery.faults import BadImage
from mcsam_d2.imagery.read import read_shown
from mcsam_d2.imagery.settings import PixelSettings
from mcsam_d2.inference.draw import label_font
from mcsam_d2.labels.shapes import to_patch

logger = logging.getLogger(__name__)

COLOURS = {
    "right": (60, 220, 90),
    "poor outlines": (255, 225, 0),
    "misses": (50, 130, 255),
    "false alarms": (255, 40, 40),
}
_TRUE_OUTLINE = (0, 255, 255)  # Drawn beside a poor one.
_LEAST_SIDE_PX = 768  # Smaller images are enlarged, or the lines would hide the objects.
_LINE_PX = 18  # Of the caption.
_MARGIN_PX = 4  # Between an object and its box.
_MOST_NAMED = 40  # With more mistakes, their names would hide the image.


def draw_mistakes(scores: Scores, settings: PixelSettings, most: int) -> Iterator[Image.Image]:
    """The images with the most mistakes, the worst first."""
    kept, partners, poor = scores.found.scores >= scores.threshold(), scores.matches.partners, scores.poor()
    missed = scores.matches.counted.copy()
    missed[partners[kept & (partners >= 0)]] = False
    groups = {
        "right": scores.found[kept & (partners >= 0) & ~poor],
        "poor outlines": scores.found[kept & poor],
        "misses": scores.truth[missed],
        "false alarms": scores.found[kept & (partners == FALSE_ALARM)],
    }
    poorly_found = scores.truth[partners[kept & poor]]
    counts = np.bincount(np.concatenate([group.images for name, group in groups.items() if name != "right"]))
    faults = []
    for image in np.argsort(-counts, kind="stable")[: min(most, int(np.count_nonzero(counts)))]:
        record = scores.dataset.records[image]
        try:
            picture = _Picture(read_shown(record, settings), record)
        except BadImage as error:  # A results file is scored without the images.
            faults.append(error)
            continue
        here = {name: group[group.images == image] for name, group in groups.items()}
        picture.outline(poorly_found[poorly_found.images == image], _TRUE_OUTLINE)
        for name, group in here.items():
            picture.outline(group, COLOURS[name])
        yield picture.finish(here, scores.dataset.class_names if counts[image] <= _MOST_NAMED else [])
    if faults:
        logger.warning("%d pictures of mistakes are left out. %s", len(faults), faults[0])


class _Picture:
    def __init__(self, pixels: np.ndarray, record: dict) -> None:
        self.record, self.zoom = record, math.ceil(_LEAST_SIDE_PX / max(pixels.shape[:2]))
        self.canvas = cv2.resize(pixels, None, fx=self.zoom, fy=self.zoom, interpolation=cv2.INTER_NEAREST)

    def outline(self, objects: Objects, colour: tuple[int, int, int]) -> None:
        for rle in objects.rles if objects.has_masks else ():
            patch, x, y = to_patch(rle, self.record["height"], self.record["width"])
            if patch.size:
                mask = patch.repeat(self.zoom, 0).repeat(self.zoom, 1)
                corner = (x * self.zoom, y * self.zoom)
                rings = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=corner)[0]
                cv2.polylines(self.canvas, rings, True, colour)

    def finish(self, groups: dict[str, Objects], class_names: list[str]) -> Image.Image:
        """Add the boxes, and a caption below, so that the image keeps its pixel coordinates."""
        height, width = self.canvas.shape[:2]
        picture = Image.fromarray(self.canvas)
        pen, font = ImageDraw.Draw(picture), label_font(12)
        for name, group in groups.items():
            mistaken = name != "right"
            for box, kind, score in zip(group.boxes_xywh * self.zoom, group.kinds, group.scores, strict=True):
                x0, y0 = (box[:2] - _MARGIN_PX).clip(0, (width - 1, height - 1))
                x1, y1 = (box[:2] + box[2:] + _MARGIN_PX).clip((x0, y0), (width - 1, height - 1))
                if mistaken or not group.has_masks:
                    pen.rectangle((x0, y0, x1, y1), outline=COLOURS[name], width=1 + mistaken)
                if mistaken and class_names:
                    # A miss is named below its box, as a false alarm often lies on it.
                    text, top = ("", y1 + 1) if name == "misses" else (f" {score:.2f}", y0 - 15)
                    text = class_names[kind] + text
                    at = (max(0, min(x0, width - font.getlength(text))), max(0, min(top, height - 15)))
                    pen.text(at, text, COLOURS[name], font, stroke_width=1, stroke_fill="black")
        picture = picture.crop((0, 0, max(width, _LEAST_SIDE_PX), height + 2 * _LINE_PX + 4))
        pen, left = ImageDraw.Draw(picture), 4.0
        window = " from x {}, y {}".format(*self.record["window"]) if self.record.get("window") else ""
        title = f"{Path(self.record['file_name']).name}{window} (image id {self.record['image_id']})"
        pen.text((left, height + 3), title, "white", font)
        for name, group in groups.items():
            text = f"{name}: {len(group)}     "
            pen.text((left, height + 3 + _LINE_PX), text, COLOURS[name], font)
            left += font.getlength(text)
        return picture

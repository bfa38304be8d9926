"""A contact sheet: some images as the model sees them, with their labels."""

import math
from collections.abc import Collection, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw

from mcsam_d2.data.catalog import Dataset, box_xywh, objects
from mcsam_d2.errors import InputError
from mcsam_d2.imagery.pictures import is_our_picture, save_picture
from mcsam_d2.imagery.read import read_shown
from mcsam_d2.imagery.settings import PixelSettings
from mcsam_d2.imagery.sizing import resize
from mcsam_d2.inference.draw import class_colour, label_font, paint_mask
from mcsam_d2.labels.shapes import to_patch

_CELLS, _COLUMNS = 20, 5
_CELL_PX, _GAP_PX, _LINE_PX = 384, 4, 18
_MOST_SHRINKING = 3  # A larger image is cropped, or its objects would be specks.
_CROWD_COLOUR = (200, 200, 200)


def check_sheet_path(path: Path) -> None:
    """Images and labels can be PNGs too, so only a picture of ours is ever replaced."""
    if path.suffix.lower() != ".png":
        raise InputError(f"The sheet {path} is a PNG. Give --sheet a name that ends in .png.")
    if path.exists() and not is_our_picture(path):
        raise InputError(f"{path} exists and is not a contact sheet. Choose another name for --sheet.")


def save_sheet(path: Path, datasets: Sequence[Dataset], settings: PixelSettings, unreadable: Collection[str]) -> None:
    names = list(dict.fromkeys(name for dataset in datasets for name in dataset.class_names))
    chosen = _choose([(d, r) for d in datasets for r in d.records if str(Path(r["file_name"])) not in unreadable])
    across, down = _CELL_PX + _GAP_PX, _CELL_PX + _LINE_PX + _GAP_PX
    columns = min(_COLUMNS, len(chosen)) or 1
    cells = [_cell(dataset, record, subject, names, settings) for dataset, record, subject in chosen]
    legend = {name: colour for _, colours in cells for name, colour in colours.items()}
    rows, top = math.ceil(len(cells) / columns), math.ceil(len(legend) / (2 * columns)) * _LINE_PX + _GAP_PX
    sheet = Image.new("RGB", (columns * across, top + rows * down), (24, 24, 24))
    pen, font = ImageDraw.Draw(sheet), label_font(13)
    for place, (name, colour) in enumerate(sorted(legend.items())):
        row, column = divmod(place, 2 * columns)
        pen.text((column * across // 2 + 2, row * _LINE_PX + 2), f"\N{BLACK SQUARE} {name[:24]}", colour, font)
    for place, ((_, record, _), (pixels, _)) in enumerate(zip(chosen, cells, strict=True)):
        x, y = place % columns * across, top + place // columns * down
        pen.text((x + 2, y + 1), f"{Path(record['file_name']).name[-40:]}: {len(objects(record))}", "white", font)
        sheet.paste(Image.fromarray(pixels), (x, y + _LINE_PX))
    save_picture(sheet, path)


def _choose(items: list[tuple[Dataset, dict]]) -> list[tuple[Dataset, dict, dict | None]]:
    """An image for each class, then images spread evenly; each with the object that it must show."""
    examples: dict[str, tuple[int, dict]] = {}
    for index, (dataset, record) in enumerate(items):
        for annotation in objects(record):
            examples.setdefault(dataset.class_names[annotation["category_id"]], (index, annotation))
    subjects: dict[int, dict | None] = dict(list(examples.values())[:_CELLS])
    rest = [index for index in range(len(items)) if index not in subjects]
    for at in np.linspace(0, len(rest) - 1, min(len(rest), _CELLS - len(subjects))).round().astype(int):
        subjects[rest[at]] = next(iter(objects(items[rest[at]][1])), None)
    return [(*items[index], subjects[index]) for index in sorted(subjects)]


def _cell(
    dataset: Dataset, record: dict, subject: dict | None, names: list[str], settings: PixelSettings
) -> tuple[np.ndarray, dict[str, tuple[int, ...]]]:
    """The picture, and the colours in it by class."""
    whole = np.array([record["width"], record["height"]])
    box = np.array(box_xywh(subject) if subject else [*whole / 2, 0, 0])
    size = np.minimum(whole, max(_MOST_SHRINKING * _CELL_PX, int(1.5 * box[2:].max())))
    x, y = (box[:2] + (box[2:] - size) / 2).clip(0, whole - size).astype(int)
    scale = _CELL_PX / size.max()
    width, height = np.round(size * scale).clip(1).astype(int).tolist()
    canvas = resize(read_shown(record, settings)[y : y + size[1], x : x + size[0]], (height, width))
    colours = {}
    for annotation in record.get("annotations", []) + record.get("neighbours", []):
        patch, left, top = to_patch(annotation["segmentation"], record["height"], record["width"])
        if not patch.size:
            continue
        matrix = np.column_stack([np.eye(2) * scale, (np.array([left - x, top - y]) + 0.5) * scale - 0.5])
        mask = cv2.warpAffine(patch, matrix, (width, height)) > 127
        left, top, across, down = cv2.boundingRect(mask.view(np.uint8))
        if across:
            crowd, name = annotation.get("iscrowd"), dataset.class_names[annotation["category_id"]]
            colour = colours["crowd region" if crowd else name] = (
                _CROWD_COLOUR if crowd else class_colour(names.index(name))
            )
            paint_mask(canvas, mask[top : top + down, left : left + across], left, top, colour)
    return canvas, colours

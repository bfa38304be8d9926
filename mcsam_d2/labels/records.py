"""What a label file says, cleaned once into the records that training and evaluation share."""

import gc
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from mcsam_d2.errors import InputError, Problem, some
from mcsam_d2.labels.polygons import Rings, grouped
from mcsam_d2.labels.runs import decode_counts
from mcsam_d2.labels.shapes import Ring, Segmentation, box_polygon, to_rle

MOST_PIXELS = 500_000_000  # pycocotools overruns its buffers from 2 ** 29.
MOST_OUTLINE_PX = 2_000_000  # pycocotools takes 80 bytes for each.
_XYWH_ABS = 1  # Equal to Detectron2's BoxMode.XYWH_ABS, whose import would load torch.
BARE_BOXES = ("Objects with a box and no mask count as crowd regions", "Outline them to train on them.")
_ALIKE = ("Names that look alike count as different classes", "If they are one class, spell them the same.")
_ODD_BOXES = (
    "Boxes lie far from their masks, which spoils box AP and the choice of scale",
    "Write each bbox as x, y, width, height in pixels, or leave it out.",
)
_EMPTY = ("Objects that cover no pixel are left out", "Redraw or delete them.")


@dataclass
class Labels:
    """Detectron2 records, with boxes as x, y, width, height and classes counted from 0."""

    records: list[dict]
    classes: dict[Any, str]  # Names by the data's own ids.
    problems: list[Problem] = field(default_factory=list)
    protocol: str = "coco"
    absent_images: str = ""  # The error for whoever needs the images, if none was found.


def read_labels(read: Callable[[], Labels], need_images: bool = True) -> Labels:
    was_collecting = gc.isenabled()
    gc.disable()  # Records hold no cycles, and looking for some in millions of them would double the time.
    try:
        labels = read()
    finally:
        gc.freeze()  # With the next line, this makes them old without a look.
        gc.unfreeze()
        if was_collecting:
            gc.enable()
    if need_images and labels.absent_images:
        raise InputError(labels.absent_images)
    for record in labels.records:
        for annotation in record["annotations"]:
            annotation["bbox_mode"] = _XYWH_ABS
    return labels


class Draft(NamedTuple):
    """An object as its file has it."""

    where: str  # For messages, as in "line 3".
    category: int
    segmentation: Segmentation
    box_xywh: list[float] | None = None
    crowd: int = 0


def class_name(written: object) -> str:
    """One spelling for names that look the same, since classes are matched by name."""
    return " ".join(unicodedata.normalize("NFC", str(written)).replace("\0", "").split())


def bad_entry(file: Path, where: str, cause: str, remedy: str = "Mend or delete it.") -> InputError:
    return InputError(f"{file}, {where}: {cause}. {remedy}")


def checked_size(size_hw: tuple[int, int], image: Path, file: Path) -> tuple[int, int]:
    height, width = size_hw
    if min(size_hw) < 1 or height * width > MOST_PIXELS:
        cause = f"{width} x {height} px is not between 1 and {MOST_PIXELS:,} pixels"
        raise bad_entry(file, f"image {image.name}", cause, "Mend its size, or cut it into tiles.")
    return size_hw


def annotation_of(rle: dict, category: int, box_xywh: list[float] | None = None, crowd: int = 0) -> dict:
    counts = rle["counts"]
    return {
        "segmentation": {"size": rle["size"], "counts": counts.decode() if isinstance(counts, bytes) else counts},
        "bbox": box_xywh or coco_mask.toBbox(rle).tolist(),
        "iscrowd": crowd,
        "category_id": category,
    }


class Collector:
    """Gathers the images of one split. `source` is its label file or folder."""

    def __init__(self, source: Path) -> None:
        self.source = source
        self._records: list[dict] = []
        self._notes: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._has_masks = False

    def note(self, cause_and_remedy: tuple[str, str], file: Path, where: str = "") -> None:
        """Notes of one kind become one problem, so that a thousand do not bury the rest."""
        name = "" if file == self.source else file.name
        self._notes[cause_and_remedy].append(f"{name} {where}".strip() or file.name)

    def add(self, image: Path, size_hw: tuple[int, int], drafts: list[Draft], file: Path, **keys: Any) -> None:
        """`file` holds the drafts. `keys` go into the record."""
        height, width = checked_size(size_hw, image, file)
        annotations = self._annotations(drafts, height, width, file) if drafts else []
        if annotations and _box_is_odd(annotations[0], height, width):  # Such a slip runs through a whole file.
            self.note(_ODD_BOXES, image)
        record = {"file_name": str(image), **keys, "height": height, "width": width, "annotations": annotations}
        self._records.append(record)

    def finish(self, classes: dict[Any, str], protocol: str = "coco") -> Labels:
        if not self._records:
            raise InputError(f"{self.source} lists no images. Export it again.")
        if not self._has_masks and BARE_BOXES in self._notes:
            raise InputError(f"{self.source} holds boxes and no masks. Label the objects with polygons or masks.")
        if not self._has_masks and _EMPTY in self._notes:
            raise InputError(f"{self.source} has no mask that covers a pixel. Add polygons, or check their units.")
        self._check_names(list(classes.values()))
        # Formats without image ids go by the file's name, which users can put in their own results.
        stems = [Path(record["file_name"]).stem for record in self._records]
        for record, key in zip(self._records, stems if len({*stems}) == len(stems) else range(len(stems)), strict=True):
            record.setdefault("image_id", key)
        return Labels(self._records, classes, self.problems(), protocol)

    def problems(self) -> list[Problem]:
        notes = self._notes.items()
        return [Problem(str(self.source), f"{cause}: {some(places)}.", remedy) for (cause, remedy), places in notes]

    def note_alike(self, names: list[str]) -> None:
        alike = defaultdict(list)
        for name in names:
            alike[re.sub(r"[\s_.-]", "", unicodedata.normalize("NFKC", name).casefold())].append(name)
        for spellings in alike.values():
            if spellings[1:]:
                self.note(_ALIKE, self.source, " and ".join(map(repr, spellings)))

    def _check_names(self, names: list[str]) -> None:
        used = [names[index] for index in sorted({a["category_id"] for r in self._records for a in r["annotations"]})]
        if not all(used):
            raise InputError(f"{self.source} has objects of a class whose name is empty. Name the class.")
        self.note_alike(used)

    def _annotations(self, drafts: list[Draft], height: int, width: int, file: Path) -> list[dict]:
        annotations = []
        for draft, rings, covers in zip(drafts, *check_drafts(drafts, height, width, file), strict=True):
            where, category, segmentation, box, crowd = draft
            if box and (len(box) != 4 or not math.isfinite(sum(box))):
                raise bad_entry(file, where, f"the box {box} is not four numbers")
            if box and not (box[2] > 0 and box[3] > 0):  # Some exporters write zeros for none.
                box = None
            annotation = {"segmentation": rings, "bbox": box, "iscrowd": crowd, "category_id": category}
            if covers and box:  # Most objects, which need not be drawn.
                self._has_masks = True
            elif rings or isinstance(segmentation, dict):
                rle = to_rle(rings or segmentation, height, width)
                if not (covers or coco_mask.area(rle)):
                    self.note(_EMPTY, file, where)
                    continue
                annotation = annotation_of(rle, category, box, crowd) | ({"segmentation": rings} if rings else {})
                self._has_masks = True
            elif box:
                self.note(BARE_BOXES, file, where)
                annotation.update(segmentation=Rings.of([box_polygon(box, height, width)]).compact(), iscrowd=1)
            else:
                self.note(_EMPTY, file, where)
                continue
            annotations.append(annotation)
        return annotations


def _box_is_odd(annotation: dict, height: int, width: int) -> bool:
    """As when a box is given by its corners, or in fractions of the image."""
    x, y, across, down = coco_mask.toBbox(to_rle(annotation["segmentation"], height, width)).tolist()
    left, top, _, _, right, bottom, _, _ = box_polygon(annotation["bbox"], height, width)
    return max(map(abs, (left - x, top - y, right - x - across, bottom - y - down))) > 2 + max(across, down) / 2


def check_drafts(drafts: list[Draft], height: int, width: int, file: Path) -> tuple[list[list], list[int]]:
    """Each draft's rings of three points or more, and how many are sure to cover a pixel. Refuses faulty masks."""
    _check_rles([draft for draft in drafts if isinstance(draft.segmentation, dict)], height, width, file)
    written: list[Ring] = []
    owners = []
    for index, draft in enumerate(drafts):
        for ring in () if isinstance(draft.segmentation, dict) else draft.segmentation:
            if len(ring) % 2:
                raise bad_entry(file, draft.where, f"a polygon has {len(ring)} numbers, which are not pairs of x, y")
            if len(ring) >= 6:
                written.append(ring)
                owners.append(index)
    if not written:
        return [[]] * len(drafts), [0] * len(drafts)
    with np.errstate(invalid="ignore", over="ignore"):
        rings = Rings.of(written).thinned()
    boxes = rings.boxes_xyxy()
    # pycocotools walks every pixel of an edge, and crashes on one without an end.
    for index in np.flatnonzero(~(np.abs(boxes) < min(10 * max(height, width), MOST_PIXELS // 5)).all(1)).tolist():
        raise bad_entry(
            file, drafts[owners[index]].where, "a polygon has a point far outside its image, or not a number"
        )
    areas, lengths = rings.areas_and_lengths()
    for index in np.flatnonzero(np.bincount(owners, lengths) > MOST_OUTLINE_PX).tolist():
        raise bad_entry(file, drafts[index].where, f"its outline is longer than {MOST_OUTLINE_PX:,} px")
    # A closed curve whose area exceeds its length holds a point of the grid (Jarnik's theorem).
    sure = (areas > lengths + 1) & (boxes >= 0).all(1) & (boxes[:, 2:] <= (width, height)).all(1)
    parts, sure_parts = (np.bincount(chosen, minlength=len(drafts)) for chosen in (owners, np.array(owners)[sure]))
    return grouped(rings.compact(), parts), sure_parts.tolist()


def _check_rles(drafts: list[Draft], height: int, width: int, file: Path) -> None:
    """pycocotools trusts the counts, and crashes or hangs on wrong ones."""
    rles: list[Any] = [draft.segmentation for draft in drafts]
    texts_fit = _texts_fit([rle["counts"] for rle in rles if isinstance(rle["counts"], str)], height * width)
    for draft, rle in zip(drafts, rles, strict=True):
        size, counts = rle["size"], rle["counts"]
        if size != [height, width]:
            cause = f"an RLE mask of size {size} does not fit its image of {[height, width]}"
            raise bad_entry(file, draft.where, cause, "Both are height, width: mend the one that is wrong.")
        if isinstance(counts, str):
            fits = texts_fit or _texts_fit([counts], height * width)
        else:
            fits = sum(counts) == height * width and min(counts) >= 0
        if not fits:
            raise bad_entry(file, draft.where, "the counts of an RLE mask are damaged, so it does not fit its image")


def _texts_fit(texts: list[str], pixels: int) -> bool:
    if not texts:
        return True
    try:
        runs, starts = decode_counts(texts)
    except ValueError:
        return False
    return bool(runs.min() >= 0 and (np.add.reduceat(runs, starts) == pixels).all())

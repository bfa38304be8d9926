"""Which images a prediction reads, and where its results go."""

import glob
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path

from mcsam_d2.errors import InputError, some
from mcsam_d2.files import user_path
from mcsam_d2.imagery.pictures import is_our_picture
from mcsam_d2.imagery.read import SUFFIXES
from mcsam_d2.scenes.outputs import VECTOR_FORMATS


@dataclass
class Destination:
    """Checked, with nothing written yet."""

    path: Path
    suffix: str  # Empty for a folder of pictures.
    pictures: dict[Path, Path]  # By image: the output itself, or else its preview.

    @property
    def is_pictures(self) -> bool:
        return self.suffix in ("", ".png")

    @property
    def journal(self) -> Path:
        return Path(f"{self.path}.unfinished") if self.suffix else self.path / "pictures.unfinished"

    @classmethod
    def of(cls, text: str, images: list[Path], preview: bool | None) -> "Destination":
        path = user_path(text)
        suffix = "" if text.endswith("/") or path.is_dir() else path.suffix.lower()
        if suffix not in ("", ".png", ".json", *VECTOR_FORMATS):
            formats = ".gpkg, .geojson, .json, .png, or a folder/"
            raise InputError(f"Cannot write {path}: {suffix} is no output format. Use {formats}.")
        if suffix == ".png" and images[1:]:
            raise InputError(f"{path} can show one image, and there are {len(images)}. Name a folder for --output.")
        if suffix in ("", ".png"):
            return cls(path, suffix, {images[0]: path} if suffix else picture_paths(images, path))
        if not (suffix in VECTOR_FORMATS if preview is None else preview):
            return cls(path, suffix, {})
        many = images[1:] and picture_paths(images, Path(f"{path}.previews"))
        return cls(path, suffix, many or {images[0]: Path(f"{path}.png")})

    def check(self, inputs: list[Path], overwrite: bool) -> None:
        pictures = list(self.pictures.values())
        # A killed run may have left previews.
        outputs = pictures if self.is_pictures else [self.path, *filterfalse(is_our_picture, pictures)]
        check_outputs(outputs, inputs, overwrite)


def find_images(inputs: Sequence[str]) -> list[Path]:
    """From files, folders and globs. Each once, as an absolute path. Folders and globs leave out our pictures."""
    images = []
    for text in inputs:
        path = user_path(text)
        if path.is_file():
            images.append(path)
            continue
        matches = path.iterdir() if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
        # A mosaic counts only where it is asked for, as its sources usually lie beside it.
        suffixes = SUFFIXES | {".vrt"} & {path.suffix.lower()}
        found = [p for p in matches if p.suffix.lower() in suffixes and p.is_file() and not p.name.startswith(".")]
        found = [image for image in found if not is_our_picture(image)]
        if not found:
            raise InputError(f"There is no image at {text}. Give a file, a folder of images, or a glob.")
        images += sorted(found)
    return list(dict.fromkeys(Path(os.path.abspath(image)) for image in images))  # noqa: PTH100


def distinct_names(images: list[Path], short: list[str]) -> dict[Path, str]:
    """Each image's `short` name. Where two would clash, their paths below the images' common folder."""
    uses = Counter(name.lower() for name in short)
    root = os.path.commonpath([image.parent for image in images])
    return {
        image: name if uses[name.lower()] == 1 else image.relative_to(root).as_posix()
        for image, name in zip(images, short, strict=True)
    }


def picture_paths(images: list[Path], folder: Path) -> dict[Path, Path]:
    names = distinct_names(images, [image.stem for image in images])
    pictures = {image: folder / f"{name}.png" for image, name in names.items()}
    # A picture could replace an image there, even one that is not among the inputs.
    if {picture.parent.resolve() for picture in pictures.values()} & {image.parent.resolve() for image in images}:
        raise InputError(f"{folder} holds input images. Choose another folder for --output.")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a folder for --output.")
    return pictures


def check_outputs(outputs: Iterable[Path], inputs: list[Path], overwrite: bool) -> None:
    existing = [output for output in outputs if output.exists()]
    identities = set(map(_identity, inputs)) if existing else ()
    for output in existing:
        if _identity(output) in identities:
            raise InputError(f"{output} is an input. Choose another --output.")
    if existing and not overwrite:
        raise InputError(
            f"The output exists: {some(existing, 2)}. Pass --overwrite to replace it, or choose another --output."
        )


def _identity(file: Path) -> tuple[int, int]:
    """The same under every link and spelling."""
    status = file.stat()
    return status.st_dev, status.st_ino

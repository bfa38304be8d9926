"""Which images a prediction reads, and where its results go."""

import glob
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from mcsam_d2.errors import InputError, some
from mcsam_d2.imagery.pictures import is_our_picture
from mcsam_d2.imagery.read import SUFFIXES


def find_images(inputs: Sequence[str]) -> list[Path]:
    """From files, folders and globs. Each once, as an absolute path. Folders and globs leave out our pictures."""
    images = []
    for text in inputs:
        path = Path(os.path.expanduser(text))  # noqa: PTH111, pathlib raises for an unknown user.
        if path.is_file():
            images.append(path)
            continue
        matches = path.iterdir() if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
        found = [p for p in matches if p.suffix.lower() in SUFFIXES and p.is_file() and not p.name.startswith(".")]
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


def check_outputs(outputs: Iterable[Path], images: list[Path], overwrite: bool) -> None:
    existing = [output for output in outputs if output.exists()]
    inputs = set(map(_identity, images)) if existing else ()
    for output in existing:
        if _identity(output) in inputs:
            raise InputError(f"{output} is an input image. Choose another --output.")
    if existing and not overwrite:
        raise InputError(
            f"The output exists: {some(existing, 2)}. Pass --overwrite to replace it, or choose another --output."
        )


def _identity(file: Path) -> tuple[int, int]:
    """The same under every link and spelling."""
    status = file.stat()
    return status.st_dev, status.st_ino

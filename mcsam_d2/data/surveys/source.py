"""A survey's files, and the one name for them that configs and messages use."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from mcsam_d2.errors import InputError
from mcsam_d2.geo.layers import split_layer

WHOLE_RASTER = "all"  # In place of an area's file.
_FLAGS = {"labels": "--labels", "area": "--area", "class_column": "--class-column"}


@dataclass(frozen=True)
class Source:
    raster: str
    labels: str
    area: str = ""
    class_column: str = ""

    @classmethod
    def of(cls, raster: str, labels: str, area: str = "", class_column: str = "") -> "Source":
        """With absolute paths."""
        area = area if area in ("", WHOLE_RASTER) else _absolute(area)
        return cls(_absolute(raster), _absolute(labels), area, class_column)

    @classmethod
    def named(cls, name: str) -> "Source | None":
        """From `scene.tif?labels=drawn.gpkg&area=labelled.gpkg&class_column=kind`. None for any other kind of name."""
        raster, mark, rest = name.rpartition("?labels=")
        if not mark:
            return None
        parts = {key: unquote(value) for key, _, value in (part.partition("=") for part in f"labels={rest}".split("&"))}
        for key in parts.keys() - _FLAGS.keys():
            raise InputError(f"The data set {name} has the unknown part {key!r}. Use {', '.join(_FLAGS)}.")
        return cls.of(raster, **parts)

    @property
    def name(self) -> str:
        escaped = {key: re.sub("[%&?]", lambda mark: f"%{ord(mark[0]):X}", value) for key, value in self._parts()}
        return self.raster + "?" + "&".join(f"{key}={value}" for key, value in escaped.items())

    @property
    def arguments(self) -> list[str]:
        """As the commands take it."""
        return [self.raster, *(text for key, value in self._parts() for text in (_FLAGS[key], value))]

    @property
    def files(self) -> list[Path]:
        return [
            split_layer(text)[0] for text in (self.raster, self.labels, self.area) if text not in ("", WHOLE_RASTER)
        ]

    def _parts(self) -> list[tuple[str, str]]:
        return [(key, value) for key in _FLAGS if (value := getattr(self, key))]


def _absolute(text: str) -> str:
    path, layer = split_layer(text)
    return f"{path}:{layer}" if layer else str(path)

"""Read a config file that may come from anyone: it runs no code, and its bases are files on this machine."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from mcsam_d2.errors import InputError
from mcsam_d2.files import user_path

_MOST_BYTES, _MOST_VALUES, _MOST_BASES = 1 << 20, 200_000, 20


def read_config(file: str) -> dict[str, Any]:
    """Its values and its bases', by their full keys."""
    if not file:
        raise InputError("No config is given. Pass one, such as --config-file configs/fast.yaml.")
    path, values = Path(file), dict[str, Any]()
    try:
        for _ in range(_MOST_BASES):
            own = _read_one(path)
            base = own.pop("_BASE_", None)
            values = own | values
            if base is None:
                return values
            if "://" in base:
                raise ValueError(f"its base {base} is an address, and none is fetched")
            path = path.parent / user_path(base)
        raise ValueError(f"it has more than {_MOST_BASES} bases, or is its own")
    except (OSError, yaml.YAMLError, ValueError, TypeError, AttributeError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"Cannot read the config {file} ({cause}). Check its path and its YAML.") from error


def flatten(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in node.items():
        values |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return values


def _read_one(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        if len(text := file.read(_MOST_BYTES + 1)) > _MOST_BYTES:
            raise ValueError(f"{path.name} is larger than {_MOST_BYTES >> 20} MB")
    nodes = [yaml.compose(text, yaml.SafeLoader)]
    for node in nodes:  # With aliases, a few lines can stand for billions of values.
        if isinstance(node, yaml.CollectionNode):
            nodes += [part for item in node.value for part in (item if isinstance(item, tuple) else [item])]
        if len(nodes) > _MOST_VALUES:
            raise ValueError(f"{path.name} has more than {_MOST_VALUES:,} values")
    return flatten(yaml.safe_load(text))

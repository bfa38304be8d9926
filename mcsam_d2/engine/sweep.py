"""The runs of a sweep: a list of configs, each over several seeds. Their folders hold all of its state."""

import json
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mcsam_d2.data.catalog import load_dataset
from mcsam_d2.engine.checkpoints import checkpoint_paths
from mcsam_d2.engine.config_file import flatten
from mcsam_d2.engine.locate import find_config, shipped_files
from mcsam_d2.engine.settings import load_config
from mcsam_d2.errors import InputError, some
from mcsam_d2.files import replacing

_ASKED_NAME = "asked.json"
# These may change between the parts of one run.
_FREE_KEYS = {"OUTPUT_DIR", "MODEL.DEVICE", "DATALOADER.NUM_WORKERS", "SOLVER.CHECKPOINT_PERIOD", "TEST.EVAL_PERIOD"}


@dataclass(frozen=True)
class Row:
    label: str
    config: str
    pairs: tuple[str, ...] = ()


@dataclass
class Trial:
    label: str
    seed: int
    folder: Path
    arguments: list[str]  # Of train_net.py.
    asked: dict[str, Any]  # Every setting, before the data fills any in.

    def begin(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with replacing(self.folder / _ASKED_NAME) as file:
            file.write(json.dumps(self.asked, indent=1).encode())

    def final_metrics(self) -> dict[str, float] | None:
        """None until the run has ended."""
        try:
            last = json.loads((self.folder / "metrics.json").read_bytes().splitlines()[-1])
        except (FileNotFoundError, IndexError, ValueError):  # A killed run may leave half a line.
            return None
        return last if "training_seconds" in last else None


def plan_sweep(sources: Sequence[str], seeds: Sequence[int], pairs: Sequence[str], folder: Path) -> list[Trial]:
    """Every row for the first seed, then for the next, so that a stopped sweep has whole comparisons."""
    rows = list(dict.fromkeys(row for source in sources for row in _rows(source)))
    names = [re.sub(r"[^\w=-]+", "_", row.label).strip("_").lower()[:100] or "run" for row in rows]
    if repeated := [row.label for row, name in zip(rows, names, strict=True) if names.count(name) > 1]:
        raise InputError(f"The rows {some(map(repr, repeated))} would share a folder. Give each a label of its own.")
    return [
        _trial(row, seed, pairs, folder / name / f"seed{seed}")
        for seed in dict.fromkeys(seeds)
        for row, name in zip(rows, names, strict=True)
    ]


def _trial(row: Row, seed: int, shared: Sequence[str], folder: Path) -> Trial:
    if own := {"SEED", "OUTPUT_DIR"} & {*row.pairs[::2], *shared[::2]}:
        raise InputError(f"mcsam sweep sets {some(own)} itself. Use --seeds and --output.")
    pairs = [*row.pairs, *shared, "SEED", str(seed), "OUTPUT_DIR", str(folder)]
    try:
        cfg, _ = load_config(row.config, pairs)
        if len(cfg.DATASETS.TEST) + bool(cfg.DATASETS.HELD_OUT) != 1:
            raise InputError("A sweep compares scores on one data set. Name one in DATASETS.TEST.")
    except InputError as error:
        raise InputError(f"In the row {row.label!r}: {error}") from error
    asked = json.loads(json.dumps({key: value for key, value in flatten(cfg).items() if key not in _FREE_KEYS}))
    trial = Trial(row.label, seed, folder, ["--resume", "--config-file", row.config, *pairs], asked)
    if checkpoint_paths(folder) or trial.final_metrics():
        before = json.loads((folder / _ASKED_NAME).read_bytes())
        if changed := [key for key, value in asked.items() if before.get(key, value) != value]:
            raise InputError(f"{folder} was trained with another {some(changed)}. Choose another --output or label.")
    return trial


def check_data(trials: Sequence[Trial]) -> None:
    """Load each data set once, so that a missing one is one error and not one for each run."""
    named = {
        (name, trial.asked[f"DATASETS.{part}_IMAGES"])
        for trial in trials
        for part in ("TRAIN", "TEST")
        for name in trial.asked[f"DATASETS.{part}"]
    }
    for name, images in sorted(named):
        load_dataset(name, images)


def _rows(source: str) -> list[Row]:
    """`source` is a list or a config, by its path or shipped name."""
    shipped = shipped_files(".txt")
    file = Path(source) if Path(source).is_file() else shipped.get(source.removeprefix("configs/").removesuffix(".txt"))
    if file is None and source.endswith(".txt"):
        raise InputError(f"There is no list {source}. Name a text file, or one of {', '.join(shipped)}.")
    if file is None or file.suffix in (".yaml", ".yml"):
        return [Row(source.removesuffix(Path(source).suffix), find_config(source))]
    if rows := list(_read_list(file)):
        return rows
    raise InputError(f"{file} lists no runs. Write one to a line, as LABEL: CONFIG [KEY VALUE ...]")


def _read_list(file: Path) -> Iterator[Row]:
    try:
        lines = file.read_text("utf-8-sig").splitlines()
    except UnicodeError as error:
        raise InputError(f"{file} is not UTF-8 text. Save it as that.") from error
    for number, line in enumerate(lines, 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        label, _, rest = line.partition(":")
        try:
            config, *pairs = shlex.split(rest, comments=True)
        except ValueError as error:
            raise InputError(
                f"Line {number} of {file} is not LABEL: CONFIG [KEY VALUE ...]. Check its quotes."
            ) from error
        beside = file.parent / config
        yield Row(label.strip(), str(beside) if beside.is_file() else find_config(config), tuple(pairs))

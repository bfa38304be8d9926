"""A run's folder, held by one run at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from mcsam_d2.engine.checkpoints import checkpoint_paths
from mcsam_d2.engine.run import Run
from mcsam_d2.errors import InputError
from mcsam_d2.files import replacing

METRICS_NAME = "metrics.json"


@contextmanager
def holding(run: Run) -> Iterator[Path]:
    """The system frees the lock when the process ends, however it ends."""
    folder = Path(run.cfg.OUTPUT_DIR)
    folder.mkdir(parents=True, exist_ok=True)
    busy = InputError(f"Another run is using {folder}. Wait for it to end, or train in another folder.")
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise busy from None
    with lock:
        if checkpoint_paths(folder) != run.saved:  # It saved while this one was being prepared.
            raise busy
        for leftover in folder.glob(".model*.partial"):
            leftover.unlink()
        if run.resumed:
            _cut_metrics(folder / METRICS_NAME, run.resumed.training["iteration"] + 1)
        yield folder


def _cut_metrics(path: Path, step: int) -> None:
    """Without a torn line, and without the steps that are about to be taken again. Final scores stay."""
    kept = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            if json.loads(line).get("iteration", 0) < step or b"training_seconds" in line:
                kept.append(line + b"\n")
    with replacing(path) as file:
        file.writelines(kept)

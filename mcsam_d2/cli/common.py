"""What every command does around its work."""

import ctypes
import logging
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mcsam_d2.errors import InputError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
# Of Detectron2's loggers, only those for progress and scores: the others print the whole model.
_LOGGERS = ("mcsam_d2", "detectron2.utils.events", "detectron2.evaluation")


@contextmanager
def command() -> Iterator[None]:
    """Log to standard error, and turn bad input into one message and a non-zero exit."""
    log_to(logging.StreamHandler())
    if platform.libc_ver()[0] == "glibc":
        # Reuse freed memory: mapping each large tensor anew spends much of a CPU's time on page faults.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    except InputError as error:
        sys.exit(f"Error: {error}")


def log_to(handler: logging.Handler) -> None:
    handler.setFormatter(logging.Formatter("[%(asctime)s] %(message)s", "%H:%M:%S"))
    for name in _LOGGERS:
        logger = logging.getLogger(name)
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        logger.propagate = False


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the output folder {path} ({error.strerror}). Choose another.") from error

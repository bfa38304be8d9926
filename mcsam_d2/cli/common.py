"""What every command does around its work."""

import ctypes
import logging
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from mcsam_d2.errors import InputError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Of Detectron2's loggers, only those for progress and scores: the others print the whole model.
_LOGGERS = ("mcsam_d2", "detectron2.utils.events", "detectron2.evaluation")


@contextmanager
def command() -> Iterator[None]:
    """Log to standard error, and turn bad input into one message and a non-zero exit."""
    log_to(logging.StreamHandler())
    if platform.libc_ver()[0] == "glibc":
        # Reuse the memory of tensors up to 32 MB, which saves page faults. Larger ones would fragment the heap.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    except InputError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error}. Check the path, its permissions and the space on its disk.")


def log_to(handler: logging.Handler) -> None:
    handler.setFormatter(logging.Formatter("[%(asctime)s] %(message)s", "%H:%M:%S"))
    for name in _LOGGERS:
        logger = logging.getLogger(name)
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        logger.propagate = False

"""A bar of tiles on a terminal, and a line now and then in a log."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

logger = logging.getLogger(__name__)

_REPORT_S = 30


@contextmanager
def progress(total: int, left: int) -> Iterator[Callable[[], None]]:
    """Call what it yields after each tile."""
    if left < total:
        logger.info("Continuing: %d of %d tiles are done", total - left, total)
    done, start = 0, time.monotonic()
    reported = start

    def advance() -> None:
        nonlocal done, reported
        done, now = done + 1, time.monotonic()
        bar.update()
        if bar.disable and now - reported > _REPORT_S:
            reported, rest = now, tqdm.format_interval((now - start) * (left - done) / done)
            logger.info("Tile %d of %d; %s to go", total - left + done, total, rest)

    hidden = not (sys.stderr.isatty() and logger.isEnabledFor(logging.INFO))
    with tqdm(total=total, initial=total - left, unit="tile", leave=False, disable=hidden) as bar:
        yield advance

"""SIGTERM and Ctrl-C ask a run to save after its step, and then to stop."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from detectron2.utils import comm

logger = logging.getLogger(__name__)


class StopRequests:
    def __init__(self) -> None:
        self._numbers: list[int] = []

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Outside this block, a signal ends the process at once."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        handlers = {n: signal.signal(n, self._note) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def agreed(self) -> int:
        """The number of a signal that any process has had, or 0. All processes call it together."""
        return max(comm.all_gather(self._numbers[0] if self._numbers else 0))

    def _note(self, number: int, _: object) -> None:
        if number == signal.SIGINT and number in self._numbers:
            raise KeyboardInterrupt
        if not self._numbers:
            logger.info("Saving after this step." + " Ctrl-C again stops at once." * (number == signal.SIGINT))
        self._numbers.append(number)

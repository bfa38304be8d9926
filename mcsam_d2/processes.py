"""What every helper process does."""

import multiprocessing
import os
import threading


def end_with_parent() -> None:
    """A killed command would otherwise leave its processes holding their GPUs."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def share_cores(processes: int) -> None:
    """Call it before torch is imported."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // processes)))

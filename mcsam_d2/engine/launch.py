"""Run one piece of work in several processes, on GPUs with NCCL or on CPUs with gloo."""

import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist

from mcsam_d2.errors import InputError, Stopped
from mcsam_d2.processes import end_with_parent, share_cores

_PATIENCE = timedelta(minutes=30)  # For other machines to start, and for the first process to write a report.
_GRACE_S = 3  # For the others to end by themselves, once one process has failed.
_RESUME = "Add --resume to continue from the last checkpoint."


@dataclass(frozen=True)
class Machines:
    """As Detectron2's flags give them."""

    processes: int = 1  # On each.
    count: int = 1
    rank: int = 0
    url: str = ""

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.count:
            raise InputError(f"--machine-rank is {self.rank}. Count the {self.count} of --num-machines from 0.")
        if self.count > 1 and not self.url.startswith(("tcp://", "file://")):
            raise InputError(f"--dist-url is {self.url!r}. Give the first machine's, such as tcp://HOST:29500.")


def launch(work: Callable[[], None], machines: Machines, device: str) -> None:
    """Under torchrun, this process is one of the group. `work` is pickled, and its first error is raised here."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "LOCAL_RANK" in os.environ:
        if machines.processes * machines.count > 1:
            raise InputError("torchrun starts the processes itself. Leave out --num-gpus and --num-machines.")
        _check_gpus(int(os.environ["LOCAL_RANK"]) + 1, device, "--nproc-per-node")
        return _in_group(work, device, int(os.environ["LOCAL_RANK"]), {})
    if machines.processes * machines.count == 1:
        return work()
    _check_gpus(machines.processes, device, "--num-gpus")
    with TemporaryDirectory() as folder:
        # One machine needs no port, so two runs on it cannot collide.
        _spawn(work, machines, device, machines.url if machines.count > 1 else Path(folder, "group").as_uri())


def _check_gpus(processes: int, device: str, flag: str) -> None:
    if device == "cuda" and processes > torch.cuda.device_count():
        raise InputError(f"This machine has {torch.cuda.device_count()} GPUs. Lower {flag}.")


def _spawn(work: Callable[[], None], machines: Machines, device: str, url: str) -> None:
    context = multiprocessing.get_context("spawn")
    errors = context.SimpleQueue()
    share_cores(machines.processes)
    if machines.count == 1 and sys.platform == "linux":
        for library in ("GLOO", "NCCL"):  # Nothing then listens on the network.
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    processes = []
    for local in range(machines.processes):
        rank, size = machines.rank * machines.processes + local, machines.count * machines.processes
        group = {"init_method": url, "rank": rank, "world_size": size}
        processes.append(context.Process(target=_child, args=(errors, work, device, local, group)))
        processes[-1].start()
    signals: list[int] = []

    def pass_on(number: int, _: object) -> None:
        hurried = number == signal.SIGINT and number in signals
        signals.append(number)
        for process in processes:
            process.kill() if hurried else process.terminate()

    handlers = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        running = processes
        while running and not any(process.exitcode for process in processes):
            multiprocessing.connection.wait([process.sentinel for process in running])
            running = [process for process in running if process.exitcode is None]
        killed = [-code for process in processes if (code := process.exitcode or 0) < 0]
        for process in running:
            process.join(_GRACE_S / len(running))
    finally:
        for process in processes:
            process.kill()
            process.join()
        for number, handler in handlers.items():
            signal.signal(number, handler)
    error = None if errors.empty() else errors.get()
    if error and killed == [signal.SIGABRT] * len(killed):  # A group's threads may abort on the way out.
        killed = []
    if signals and (killed or isinstance(error, Stopped)):
        raise Stopped(signals[0], error.args[1] if isinstance(error, Stopped) else f"Stopped. {_RESUME}")
    if killed:
        memory = " (as when memory runs out)" * (killed[0] == signal.SIGKILL)
        raise InputError(f"A training process died of {signal.Signals(killed[0]).name}{memory}. {_RESUME}")
    if error:
        raise error
    if any(process.exitcode for process in processes):
        raise InputError(f"A training process failed, for the reason above. {_RESUME}")


def _child(errors: Any, work: Callable[[], None], device: str, local_rank: int, group: dict[str, Any]) -> None:
    end_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent passes it on.
    try:
        _in_group(work, device, local_rank, group)
    except (InputError, Stopped) as error:  # Most come from every process, and one message is enough.
        errors.put(type(error)(*error.args))
        sys.exit(1)


def _in_group(work: Callable[[], None], device: str, local_rank: int, group: dict[str, Any]) -> None:
    if device == "cuda":
        torch.cuda.set_device(local_rank)
    try:
        dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=_PATIENCE, **group)
    except (RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"The processes cannot meet ({cause}). Check --dist-url and the network.") from error
    try:
        work()
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or re.search(r"gloo[/\\]transport", str(error)):
            raise InputError(f"Another training process has ended or cannot be reached. {_RESUME}") from error
        raise
    dist.destroy_process_group()

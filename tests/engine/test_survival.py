"""Real processes, which are killed, stopped, starved of disk and joined into groups on the loopback address."""

import multiprocessing
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

import psutil
import pytest
import torch
from safetensors.torch import load_file

from helpers import CONFIGS, ROOT, call, metrics, small_options
from mcsam_d2.cli import train_net
from mcsam_d2.data.loader import outlive_stop_requests
from mcsam_d2.engine.checkpoints import checkpoint_paths
from mcsam_d2.inference.model_file import ModelFile

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and limits")
ALONE = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture
def arguments(sam_file, ships, tmp_path):
    def make(*flags, recipe="proposed", folder="out", **changes):
        changes = {"DATASETS__TRAIN": ships, "DATASETS__TEST": (), "OUTPUT_DIR": tmp_path / folder, **changes}
        return [*map(str, ("--config-file", CONFIGS[recipe], *flags)), *small_options(recipe, sam_file, **changes)]

    return make


@pytest.fixture
def start():
    started = []

    def run(arguments, through=(), **options):
        command = [sys.executable, *through, ROOT / "train_net.py", *arguments]
        started.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True, **options))
        return started[-1]

    yield run
    for process in started:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_for(path, process):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def ended(process, status=0):
    log = process.communicate(timeout=180)[1]
    assert process.returncode == status, log
    assert "Traceback" not in log
    return log


def saved_step(folder):
    return ModelFile.read(checkpoint_paths(folder)[-1]).training["iteration"] + 1


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_killed_stopped_and_starved_of_disk_a_run_ends_as_an_unbroken_one(arguments, start, tmp_path):
    make = partial(arguments, "--resume", SOLVER__MAX_ITER=120, SOLVER__EMA_DECAY=0.9, SOLVER__CHECKPOINT_PERIOD=10)
    folder = tmp_path / "out"
    wait_for(folder / "model_0000009.pth", process := start(make()))
    process.send_signal(signal.SIGSTOP)
    with pytest.raises(SystemExit, match="Another run is using"):
        call(train_net.main, *make())
    process.kill()
    ended(process, -signal.SIGKILL)

    step, small = saved_step(folder), partial(resource.setrlimit, resource.RLIMIT_FSIZE, (500_000,) * 2)
    log = ended(start(make(), preexec_fn=small), 1)
    assert "File too large" in log.splitlines()[-1]
    assert (saved_step(folder), list(folder.glob("*.partial"))) == (step, [])

    for number in (signal.SIGTERM, signal.SIGINT):
        next_one = folder / f"model_{saved_step(folder) // 10 * 10 + 9:07d}.pth"
        wait_for(next_one, process := start(make(), preexec_fn=partial(signal.signal, number, signal.SIG_DFL)))
        process.send_signal(number)
        log = ended(process, 128 + number)
        assert f"saved after {saved_step(folder)} steps" in log

    call(train_net.main, *make())
    call(train_net.main, *make(folder="unbroken"))
    models = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "unbroken"))
    torch.testing.assert_close(*models, atol=0, rtol=0)
    steps = [line["iteration"] for line in metrics(folder)]
    assert steps == sorted(set(steps))


SAME_BATCH = {"SOLVER__IMS_PER_PASS": 1, "SOLVER__OPTIMIZER": "sgd", "SOLVER__BASE_LR": 0.01, "SOLVER__MAX_ITER": 3}
EXPERTS = {"MODEL__SBFPN__ATTENTION": "experts", "MODEL__SBFPN__LINK_GATES": True, "MODEL__RESNETS__NORM": "FrozenBN"}


@pytest.mark.parametrize(("how", "recipe"), [("torchrun", "proposed"), ("machines", "rcnn")])
def test_two_processes_train_as_one(how, recipe, arguments, start, ships, tmp_path):
    make = partial(arguments, recipe=recipe, DATASETS__TEST=ships, **SAME_BATCH, **EXPERTS if recipe == "rcnn" else {})
    if how == "torchrun":
        flags = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", str(free_port())]
        processes = [start(make(), ["-m", "torch.distributed.run", *flags], env=ALONE)]
    else:
        flags = ["--num-machines", 2, "--dist-url", f"tcp://127.0.0.1:{free_port()}", "--machine-rank"]
        processes = [start(make(*flags, rank), env=ALONE) for rank in range(2)]
    call(train_net.main, *make(folder="one"))
    assert "2 processes of cpu" in [ended(process) for process in processes][0]  # noqa: RUF015
    two, one = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "one"))
    torch.testing.assert_close(two, one, atol=1e-5, rtol=1e-4)
    two, one = (metrics(tmp_path / name)[-1] for name in ("out", "one"))
    assert two["total_loss"] == pytest.approx(one["total_loss"], rel=1e-3)


def test_a_job_ends_when_a_process_dies_and_then_resumes_and_stops_in_good_order(arguments, start, tmp_path):
    changes = {"MODEL__RESNETS__NORM": "SyncBN", "SOLVER__MAX_ITER": 5000, "SOLVER__CHECKPOINT_PERIOD": 3}
    command, folder = arguments("--resume", "--num-gpus", 2, recipe="rcnn", **changes), tmp_path / "out"
    wait_for(folder / "model_0000002.pth", process := start(command, env=ALONE))
    children = psutil.Process(process.pid).children()
    children[-1].kill()
    assert "died of SIGKILL" in ended(process, 1).splitlines()[-1]
    assert not psutil.wait_procs(children, 10)[1]
    step = saved_step(folder)
    wait_for(folder / f"model_{step + 2:07d}.pth", process := start(command, env=ALONE))
    os.killpg(process.pid, signal.SIGTERM)  # As Slurm does.
    log = ended(process, 128 + signal.SIGTERM)
    assert f"from step {step} " in log
    assert log.count(f"saved after {saved_step(folder)} steps") == 1


def idle_worker(ready):
    outlive_stop_requests(0)
    ready.set()
    time.sleep(60)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_data_worker_obeys_only_its_parent():
    context = multiprocessing.get_context("fork")
    worker = context.Process(target=idle_worker, args=(ready := context.Event(),), daemon=True)
    worker.start()
    assert ready.wait(30)
    subprocess.run(f"kill -INT {worker.pid}; kill -TERM {worker.pid}; sleep 0.2", shell=True, check=True)
    assert worker.is_alive()
    worker.terminate()
    worker.join(10)
    assert worker.exitcode == 0

"""Other processes give the result of this one. The cluster is the test's own, on the loopback address."""

import os
import socket
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from helpers import ROOT
from mcsam_d2.errors import InputError
from mcsam_d2.scenes import workers
from mcsam_d2.scenes.journal import Journal
from mcsam_d2.scenes.run import Prediction
from painted import Perfect, paint, predicted, read_polygons, write_scene

distributed = pytest.importorskip("distributed")


@pytest.fixture
def scenes(tmp_path):
    """A 16-bit scene of many tiles, one of a single tile, and one that breaks off."""
    corners = np.random.default_rng(0).integers(0, 280, (40, 2))
    values = paint((300, 300), np.hstack([corners, corners + 30]))
    write_scene(tmp_path / "a.tif", values.astype(np.uint16) * 7)
    write_scene(tmp_path / "b.tif", values[:50, :50])
    broken = write_scene(tmp_path / "c.tif", values)
    broken.write_bytes(broken.read_bytes()[:-30_000])
    return sorted(tmp_path.iterdir())


def check_same_as_here(scenes, output, others):
    expected = predicted(scenes[:2], output, Perfect(least=20), tile=64)
    with pytest.raises(InputError, match=r"1 of 3 images failed.*c\.tif"):
        Prediction(scenes, output, tile=64, overwrite=True).run(here := Perfect(), others)
    assert len(expected) > 30
    assert read_polygons(output) == expected
    assert not here.seen


def test_two_dask_workers_give_the_local_result_even_if_one_is_killed(scenes, tmp_path, monkeypatch):
    options = {"host": "127.0.0.1", "processes": True, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=0, **options) as cluster, distributed.Client(cluster) as client:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address, "--nthreads", "1"]
        command += ["--no-nanny", "--no-dashboard", "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
        environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
        processes = [subprocess.Popen(command, env=environment, cwd=tmp_path) for _ in range(2)]
        try:
            client.wait_for_workers(2, timeout=90)
            with workers.cluster(cluster.scheduler_address, partial(Perfect, least=20, pause_s=0.02)) as others:
                check_same_as_here(scenes, tmp_path / "out.gpkg", others)
                assert all(client.run(lambda: len(workers._loaded)).values())
                add = Journal.add

                def add_and_kill(journal, scene, result):
                    if result.tile.row == 2 and not here.pop():
                        processes[0].kill()
                    add(journal, scene, result)

                here = [False] * 99 + [True] * 6  # The local run, which comes first, has six tiles in that row.
                monkeypatch.setattr(Journal, "add", add_and_kill)
                check_same_as_here(scenes, tmp_path / "out.gpkg", others)
                assert [process.poll() for process in processes] == [-9, None]
        finally:
            for process in processes:
                process.kill()
                process.wait()


def test_each_gpu_gets_a_process(scenes, tmp_path):
    with workers.gpus(["3", "5"], partial(Perfect, least=20, pause_s=0.02)) as others:
        check_same_as_here(scenes, tmp_path / "out.gpkg", others)
        asked = [others.executor.submit(subprocess.getoutput, "sleep 0.3; echo $CUDA_VISIBLE_DEVICES") for _ in "abcd"]
        assert {future.result() for future in asked} == {"3", "5"}
        other_model = Perfect()
        other_model.fingerprint = "another"
        with pytest.raises(InputError, match="another model"):
            Prediction(scenes[1], tmp_path / "new.gpkg").run(other_model, others)


def test_no_scheduler(monkeypatch):
    monkeypatch.setattr(workers, "_CONNECT_S", 0.3)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="No Dask scheduler answers"):
            workers.cluster(f"tcp://127.0.0.1:{silent.getsockname()[1]}", Perfect).__enter__()

"""Building, caching and choosing a deformable-attention kernel."""

import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from mcsam_d2.ops import deform_attn_build as build
from mcsam_d2.ops import deform_attn_reference as reference
from mcsam_d2.ops import deform_attn_select as select
from mcsam_d2.ops import ms_deform_attn
from mcsam_d2.ops.deform_attn_kernel import CpuKernel

CPU = torch.device("cpu")


def require(find_compiler):
    try:
        return find_compiler()
    except build.KernelError as error:
        pytest.skip(str(error))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my cache"))
    return tmp_path / "my cache" / "mcsam_d2" / "kernels"


@pytest.fixture
def log(monkeypatch, caplog):
    """The log of a process that has chosen no implementation yet."""
    monkeypatch.setattr(select, "_chosen", {})
    # Listen directly, since Detectron2's logger set-up stops propagation.
    monkeypatch.setattr(select.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(select.logger, "propagate", False)
    caplog.set_level(logging.INFO, select.logger.name)
    return caplog


@pytest.fixture
def build_tiny(cache, tmp_path, monkeypatch):
    """Builds a one-line library, which is quick."""
    compiler = require(build.find_cxx)
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    (tmp_path / "deform_attn.h").write_text("#define OFFSET 0\n")
    (tmp_path / "tiny.cpp").write_text('#include "deform_attn.h"\nextern "C" int answer() { return N + OFFSET; }\n')
    return lambda n=42: build.build(compiler, ["-shared", "-fPIC", f"-DN={n}"], "tiny.cpp").answer()


def use_twice():
    for _ in range(2):
        value = torch.full((1, 1, 1, 1), 3.0, requires_grad=True)
        output = ms_deform_attn(value, [(1, 1)], torch.full((1, 1, 1, 1, 1, 2), 0.5), torch.full((1, 1, 1, 1, 1), 2.0))
        output.backward()
        assert (output.item(), value.grad.item()) == (6, 2)


def assert_falls_back(log, reason):
    use_twice()
    (record,) = log.records
    assert record.levelno == logging.WARNING
    assert "plain torch" in record.message and reason in record.message and "\n" not in record.message


def test_the_kernel_is_announced_once_and_leaves_the_seed_alone(log):
    require(build.find_cxx)
    state = torch.get_rng_state()
    use_twice()
    (message,) = log.messages
    assert "uses the CPU kernel" in message
    assert torch.equal(state, torch.get_rng_state())


def test_first_use_in_inference_mode_under_autocast(log):
    require(build.find_cxx)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert select.kernel_for(CPU) is not None


@pytest.mark.skipif(sys.platform != "linux" or not torch.backends.openmp.is_available(), reason="needs Linux, OpenMP")
def test_the_cpu_kernel_starts_no_threads_beside_torchs():
    require(build.find_cxx)
    torch.ones(10**6).sin()  # starts torch's
    before = set(Path("/proc/self/task").iterdir())
    kernel = CpuKernel(build.build_cpu())
    select.verify(kernel, CPU)
    assert "one thread" not in kernel.name
    assert set(Path("/proc/self/task").iterdir()) <= before


def test_without_a_compiler(log, monkeypatch, tmp_path):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    assert_falls_back(log, "no C++ compiler was found")


def test_with_a_wrong_cxx(log, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert_falls_back(log, "CXX names no-such-compiler")


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("printf 'In file a:\\na: error: too old\\nstopped\\n' >&2; exit 1", "a: error: too old"),
        ('for last; do :; done; echo "not a library" > "$last"', ".so"),
    ],
)
def test_when_the_build_or_the_load_fails(log, cache, monkeypatch, tmp_path, script, reason):
    compiler = tmp_path / "my compiler"
    compiler.write_text(f'#!/bin/sh\n[ "$1" = --version ] && exit 0\n{script}\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    assert_falls_back(log, reason)
    assert not list(cache.iterdir())


@pytest.mark.parametrize("factor", [1.05, float("nan")])
@pytest.mark.parametrize(
    ("faulty", "name"), list(enumerate(["output", "value gradient", "location gradient", "weight gradient"]))
)
def test_a_kernel_that_is_wrong_in_one_dtype_is_not_trusted(log, monkeypatch, faulty, name, factor):
    def spoil(index, result, value):
        return result * factor if index == faulty and value.dtype == torch.bfloat16 else result

    class Wrong:
        dtypes = (torch.float32, torch.float16, torch.bfloat16)

        def forward(self, value, *rest):
            return spoil(0, reference.forward(value, *rest), value)

        def backward(self, grad, value, *rest):
            return [spoil(i, x, value) for i, x in enumerate(reference.backward(grad, value, *rest), 1)]

    monkeypatch.setattr(select, "_load", lambda device: Wrong())
    assert_falls_back(log, f"{name} differs from plain torch's in torch.bfloat16")


def test_a_gpu_without_nvcc(log, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(build.shutil, "which", lambda name: None)
    assert select.kernel_for(torch.device("cuda:1")) is None
    (message,) = log.messages
    assert "cuda:1 uses plain torch" in message and "nvcc was not found" in message


def test_the_cache_is_reused_until_flags_or_sources_change(build_tiny, cache, tmp_path):
    assert build_tiny() == 42
    (library,) = cache.iterdir()
    inode = library.stat().st_ino
    assert build_tiny() == 42 and library.stat().st_ino == inode
    assert build_tiny(7) == 7
    (tmp_path / "deform_attn.h").write_text("#define OFFSET 1\n")
    assert build_tiny() == 43


def test_a_damaged_library_is_rebuilt(build_tiny, cache):
    build_tiny()
    (library,) = cache.iterdir()
    library.unlink()  # it is mapped, so do not write into it
    library.write_text("damaged")
    assert build_tiny() == 42
    assert library.read_bytes() != b"damaged"


def test_concurrent_builds_leave_one_library(build_tiny, cache):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(build_tiny, [42] * 4)) == [42] * 4
    assert len(list(cache.iterdir())) == 1


def test_a_cache_that_cannot_be_made_does_not_stop_the_build(build_tiny, cache):
    cache.parents[1].write_text("a file in the way")
    assert build_tiny() == 42


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)])  # without and with vector atomics
def test_the_cuda_source_compiles_and_loads(cache, capability):
    require(build.find_nvcc)
    library = build.build_cuda(capability)
    assert library.deform_attn_forward and library.deform_attn_backward

"""Compile the kernels in ``csrc/`` on first use, and keep them in a per-user cache."""

import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

SOURCES = Path(__file__).parent / "csrc"
_HEADER = "deform_attn.h"
_TIMEOUT_S = 300


class KernelError(RuntimeError):
    """A kernel could not be built, loaded, run or trusted. The message is one line."""


def build_cpu() -> ctypes.CDLL:
    """Load the CPU kernel, compiling it if the cache lacks it."""
    flags = ["-std=c++17", "-O3", "-shared", "-fPIC", "-fopenmp-simd", "-fno-trapping-math", "-ffp-contract=fast"]
    # Not -march=native: the flags are part of the cache key, so different CPUs can share one cache.
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        flags += ["-mavx2", "-mfma"]
    return build(find_cxx(), flags, "deform_attn_cpu.cpp")


def build_cuda(capability: tuple[int, int]) -> ctypes.CDLL:
    """Load the CUDA kernels for a GPU of this compute capability, compiling them if the cache lacks them."""
    flags = ["-std=c++17", "-O3", "-shared", "-Xcompiler=-fPIC", f"-arch=sm_{capability[0]}{capability[1]}"]
    return build(find_nvcc(), flags, "deform_attn_cuda.cu")


def find_cxx() -> list[str]:
    """Return the C++ compiler's command. ``CXX`` is a path, or a command such as ``ccache g++``."""
    if chosen := os.environ.get("CXX", "").strip():
        command = [chosen] if shutil.which(chosen) else chosen.split()
        return [_first_program(command[:1], f"CXX names {chosen}, which was not found"), *command[1:]]
    candidates = ["c++", "g++", "clang++", f"{sys.prefix}/bin/c++"]
    return [_first_program(candidates, "no C++ compiler was found; install g++ or set CXX")]


def find_nvcc() -> list[str]:
    """Return nvcc's command."""
    candidates = [f"{sys.prefix}/bin/nvcc", "nvcc", "/usr/local/cuda/bin/nvcc"]
    if home := os.environ.get("CUDA_HOME"):
        candidates.insert(0, f"{home}/bin/nvcc")
    return [_first_program(candidates, "nvcc was not found; install the CUDA toolkit or set CUDA_HOME")]


def build(compiler: Sequence[str], flags: Sequence[str], source: str) -> ctypes.CDLL:
    """Load the shared library made from one file of ``csrc/``. Raises ``KernelError`` or ``OSError``."""
    files = {name: (SOURCES / name).read_bytes() for name in (source, _HEADER)}
    recipe = (files, compiler, flags, _run([*compiler, "--version"]), platform.machine(), platform.libc_ver())
    name = f"{Path(source).stem}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]}.so"
    cache = _cache_folder()
    try:
        return ctypes.CDLL(str(cache / name))
    except OSError:
        pass  # absent or damaged

    try:
        cache.mkdir(parents=True, exist_ok=True)
        scratch, keep = tempfile.TemporaryDirectory(dir=cache), True
    except OSError:
        scratch, keep = tempfile.TemporaryDirectory(), False  # a read-only home costs a build in each process
    with scratch as folder:
        # Relative names only: nvcc passes paths through a shell.
        for file, content in files.items():
            Path(folder, file).write_bytes(content)
        _run([*compiler, *flags, source, "-o", name], cwd=folder)
        built = Path(folder, name)
        library = ctypes.CDLL(str(built))
        if keep:
            # Flush, then rename: no process ever sees half a file, so concurrent builds need no lock.
            with built.open("rb") as stream:
                os.fsync(stream.fileno())
            built.replace(cache / name)
        return library


def _cache_folder() -> Path:
    # Path.home() raises for a container's user that has no home.
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(root).absolute() / "mcsam_d2" / "kernels"


def _first_program(candidates: Sequence[str], complaint: str) -> str:
    for candidate in candidates:
        if path := shutil.which(candidate):
            return str(Path(path).absolute())
    raise KernelError(complaint)


def _run(command: Sequence[str], cwd: str | None = None) -> str:
    program = Path(command[0]).name
    try:
        done = subprocess.run(
            command, cwd=cwd, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S, check=False
        )
    except subprocess.TimeoutExpired as error:
        raise KernelError(f"{program} took more than {_TIMEOUT_S} s") from error
    if done.returncode:
        lines = (done.stderr + done.stdout).strip().splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line.lower()), lines[-1])
        raise KernelError(f"{program} failed: {cause.strip()}")
    return done.stdout

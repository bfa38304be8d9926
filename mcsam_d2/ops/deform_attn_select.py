"""Choose, once for each device, between a compiled kernel and plain torch."""

import logging
import threading

import torch

from . import deform_attn_reference as reference
from .deform_attn_build import KernelError, build_cpu, build_cuda
from .deform_attn_kernel import CpuKernel, CudaKernel, Kernel

logger = logging.getLogger(__name__)

_chosen: dict[torch.device, Kernel | None] = {}
_lock = threading.Lock()


def kernel_for(device: torch.device) -> Kernel | None:
    """Return the device's kernel, or None if plain torch has to serve. The first call logs which, and why."""
    with _lock:
        if device not in _chosen:
            _chosen[device] = _choose(device)
        return _chosen[device]


def verify(kernel: Kernel, device: torch.device) -> None:
    """Raise ``KernelError`` unless the kernel's values and gradients on a small input equal plain torch's."""
    generator = torch.Generator().manual_seed(0)  # our own, so that a seeded run is the same with any implementation
    shapes = [(5, 4), (2, 3)]

    def uniform(*size: int) -> torch.Tensor:
        return torch.rand(size, generator=generator, dtype=torch.float32, device="cpu")

    for dtype in kernel.dtypes:
        for channels in (3, 16, 32):  # each takes its own path through a kernel
            exact = torch.promote_types(dtype, torch.float32)
            value, grad = uniform(2, 26, 2, channels).to(dtype), uniform(2, 3, 2 * channels).to(dtype)
            locations = (1.4 * uniform(2, 3, 2, 2, 2, 2) - 0.2).to(exact)  # some on and over the borders
            weights = uniform(2, 3, 2, 2, 2).to(exact)
            inputs = (value, shapes, locations, weights)
            moved = (value.to(device), shapes, locations.to(device), weights.to(device))
            expected = (reference.forward(*inputs), *reference.backward(grad, *inputs))
            actual = (kernel.forward(*moved), *kernel.backward(grad.to(device), *moved))
            names = ("output", "value gradient", "location gradient", "weight gradient")
            for name, got, want in zip(names, actual, expected, strict=True):
                tolerance = max(1e-3, 2 * torch.finfo(want.dtype).eps)
                if not torch.allclose(got.cpu().double(), want.double(), rtol=tolerance, atol=tolerance):
                    raise KernelError(f"the kernel's {name} differs from plain torch's in {dtype}")


def _choose(device: torch.device) -> Kernel | None:
    try:
        kernel = _load(device)
        verify(kernel, device)
    except (KernelError, OSError) as error:
        logger.warning("Deformable attention on %s uses plain torch, which is slower: %s", device, error)
        return None
    logger.info("Deformable attention on %s uses %s, which passed its check against plain torch", device, kernel.name)
    return kernel


def _load(device: torch.device) -> Kernel:
    if device.type == "cpu":
        return CpuKernel(build_cpu())
    if device.type == "cuda" and not torch.version.hip:
        return CudaKernel(build_cuda(torch.cuda.get_device_capability(device)))
    raise KernelError("there are kernels only for CPUs and NVIDIA GPUs")

"""Time deformable attention against the same sum through ``grid_sample``, in one run.

Usage: python benchmarks/deform_attn.py [--device cuda] [--dtype bfloat16] [--channels 16]
"""

import argparse
import logging
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from mcsam_d2.ops import deform_attn_reference, ms_deform_attn

HEADS, POINTS = 8, 4
Inputs = tuple[Tensor, list[tuple[int, int]], Tensor, Tensor]


def pixel_decoder_inputs(image_px: int, channels: int, dtype: torch.dtype, device: str) -> Inputs:
    """Every pixel at strides 32, 16 and 8 is a query, and samples a few pixels round itself on each level."""
    sides = [image_px // stride for stride in (32, 16, 8)]
    axes = [(torch.arange(side) + 0.5) / side for side in sides]
    centres_xy = torch.cat([torch.cartesian_prod(axis, axis).flip(1) for axis in axes])
    samples = (1, len(centres_xy), HEADS, len(sides), POINTS)
    locations = centres_xy.view(1, -1, 1, 1, 1, 2) + 3 * torch.randn(*samples, 2) / torch.tensor(sides).view(-1, 1, 1)
    value = torch.randn(1, len(centres_xy), HEADS, channels).to(dtype)
    value, locations, weights = (x.to(device).requires_grad_() for x in (value, locations, torch.rand(samples)))
    return value, [(side, side) for side in sides], locations, weights


def median_ms(function: Callable[..., Tensor], inputs: Inputs, backward: bool, repeats: int) -> float:
    """Median time of a call, after one that warms up."""
    value, _, locations, weights = inputs
    grad = torch.randn_like(value).flatten(2)
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        with torch.set_grad_enabled(backward):
            output = function(*inputs)
        if backward:
            torch.autograd.grad(output, (value, locations, weights), grad)
        if value.is_cuda:
            torch.cuda.synchronize(value.device)
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--channels", type=int, default=32, help="in each head")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    torch.manual_seed(0)

    rows = ["| Queries | Pass | `grid_sample` | Ours | Ratio |", "| --- | --- | --- | --- | --- |"]
    for image_px in (512, 1024):
        inputs = pixel_decoder_inputs(image_px, args.channels, getattr(torch, args.dtype), args.device)
        for name, backward in (("forward", False), ("forward and backward", True)):
            ours = median_ms(ms_deform_attn, inputs, backward, args.repeats)
            plain = median_ms(deform_attn_reference.forward, inputs, backward, args.repeats)
            rows.append(f"| {inputs[0].shape[1]:,} | {name} | {plain:.1f} ms | {ours:.1f} ms | {plain / ours:.1f}x |")
    print("\n".join(rows))


if __name__ == "__main__":
    main()

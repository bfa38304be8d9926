"""Time the SAM-Mona encoder against stock `segment_anything`, which has no adapters, on one 1024 px image."""

import argparse
import time
from collections.abc import Callable

import torch

from mcsam_d2.cli.common import command
from mcsam_d2.modeling.sam.encoder import SamMonaEncoder
from mcsam_d2.modeling.sam.weights import load_encoder


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2)
    repeats = parser.parse_args().repeats
    sam, image = load_encoder("vit_b").eval(), torch.randn(1, 3, 1024, 1024)
    ours = SamMonaEncoder(sam).eval()
    runs: dict[str, Callable[[], torch.Tensor]] = {"stock": lambda: sam(image), "ours": lambda: ours(image)[0]}
    seconds, outputs = dict.fromkeys(runs, float("inf")), {}
    for _ in range(repeats):
        for name, run in runs.items():
            start = time.perf_counter()
            outputs[name] = run()
            seconds[name] = min(seconds[name], time.perf_counter() - start)
    error = (outputs["ours"] - outputs["stock"]).norm() / outputs["stock"].norm()
    print(f"CPU, fp32: stock {seconds['stock']:.1f} s, ours {seconds['ours']:.1f} s, ", end="")
    print(f"{seconds['stock'] / seconds['ours']:.2f}x; relative difference {error:.0e}")


if __name__ == "__main__":
    with command():  # Both get the allocator settings that the scripts use.
        main()

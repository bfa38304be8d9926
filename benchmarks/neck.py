"""Time the SBFPN paper's neck (CA-SA, two layers) on ResNet-50's maps, against its convolutions alone."""

import statistics
from collections.abc import Sequence

import torch
from detectron2.modeling import build_backbone
from timing import make_parser, wall_ms
from torch import nn

from mcsam_d2.cli.common import command
from mcsam_d2.engine.locate import find_config
from mcsam_d2.engine.settings import load_config
from mcsam_d2.modeling.precision import uses_bf16


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, repeats=7)
    parser.add_argument("--sizes", type=int, nargs="+", default=[512, 800], help="the images' sides, multiples of 32")
    args = parser.parse_args(argv)
    cfg, _ = load_config(find_config("sbfpn/model"), ["MODEL.RESNETS.WEIGHTS", ""])
    neck = build_backbone(cfg).to(args.device).eval()
    print("| Image | Precision | Neck | Its convolutions | Ratio |\n| --- | --- | --- | --- | --- |")
    for bf16 in sorted({False, uses_bf16("auto", args.device)}):
        for side in args.sizes:
            with torch.inference_mode(), torch.autocast(args.device, torch.bfloat16, enabled=bf16):
                whole, alone = _time(neck, torch.randn(1, 3, side, side, device=args.device), args.repeats)
            print(
                f"| {side} px | {'bf16' if bf16 else 'fp32'} | {whole:.0f} ms | {alone:.0f} ms | {whole / alone:.2f}x |"
            )


def _time(neck: nn.Module, images: torch.Tensor, repeats: int) -> tuple[float, float]:
    maps, calls = list(neck.bottom_up(images).values()), []
    convs = [module for module in neck.modules() if isinstance(module, nn.Conv2d)]
    hooks = [conv.register_forward_pre_hook(lambda conv, inputs: calls.append((conv, inputs[0]))) for conv in convs]
    neck.pyramid(maps)
    for hook in hooks:
        hook.remove()

    def convolutions() -> None:
        for conv, x in calls:
            conv(x)

    # In turn, so that a slow spell of the machine falls on both.
    rounds = [
        [wall_ms(run, images.device.type, 1) for run in (lambda: neck.pyramid(maps), convolutions)]
        for _ in range(repeats)
    ]
    whole, alone = map(statistics.median, zip(*rounds, strict=True))
    return whole, alone


if __name__ == "__main__":
    with command():
        main()

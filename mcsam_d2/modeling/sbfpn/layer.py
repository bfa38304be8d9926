"""One layer of the pyramid: a top-down path P, and a bottom-up path N with skips (Eq. 1 of the SBFPN paper).

Lists of maps go from the finest to the coarsest. Level `i` has the stride `2 ** i`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from detectron2.layers import Conv2d, get_norm
from fvcore.nn.weight_init import c2_xavier_fill
from torch import Tensor, nn

from mcsam_d2.modeling.layers import start_small
from mcsam_d2.modeling.sbfpn.attention import build_attention
from mcsam_d2.modeling.sbfpn.gates import Gating
from mcsam_d2.modeling.sbfpn.nodes import Experts, Links

EXPERTS, NONE = "experts", "none"  # In place of an attention spelling.
PLACEMENTS = {"top-down": "P", "bottom-up": "N", "both": "PN"}


@dataclass(frozen=True)
class Design:
    """What all layers share. `mcsam_d2/config.py` explains the fields."""

    channels: int = 256
    norm: str = ""
    average: bool = False
    bottom_up: bool = True
    skips: bool = True
    attention: str = "CA-SA"
    placement: str = "bottom-up"
    key_stride: int = 0
    experts: tuple[str, ...] = ()
    link_gates: bool = False
    gating: Gating = field(default_factory=Gating)


class Layer(nn.Module):
    """`number` counts from 1. The top-down convolutions have the names of Detectron2's FPN, whose weights so load.

    The paper is silent on how to start. Here, what it adds to FPN starts small or as the identity: the pyramid has no
    activations, and a chain of random filters would scramble pretrained features.
    """

    def __init__(self, number: int, levels: Sequence[int], inputs: Sequence[int], design: Design) -> None:
        super().__init__()
        self.levels, self.design, first = list(levels), design, number == 1
        gating = design.gating if design.link_gates else None
        for level, channels in zip(levels, inputs, strict=True):
            p, n = (f"layer{number}/{path}{level}" for path in "PN")
            output = "random" if first else "small" if design.skips else "identity"
            parts = {
                "fpn_lateral": self._conv(channels, 1, "random" if first else "identity"),
                "fpn_output": self._conv(design.channels, 3, output),
            }
            if level != levels[-1]:
                parts["p_sum"] = Links(p, {"up": nn.Upsample(scale_factor=2.0)}, design.channels, gating)
                parts["p_attention"] = self._attention("P", p, level)
            if design.bottom_up:
                links = {"down": self._conv(design.channels, 3, "small", stride=2)} if level != levels[0] else {}
                if design.skips:
                    links["skip"] = self._conv(channels, 1, "small") if first else nn.Identity()
                parts["n_sum"] = Links(n, links, design.channels, gating)
                parts["n_output"] = self._conv(design.channels, 3, "identity")
                parts["n_attention"] = self._attention("N", n, level)
            for name, part in parts.items():
                self.add_module(f"{name}{level}", part)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        outputs = self._top_down(maps)
        return self._bottom_up(outputs, maps) if self.design.bottom_up else outputs

    def _top_down(self, maps: list[Tensor]) -> list[Tensor]:
        outputs, above = [], None
        for level, source in zip(self.levels[::-1], maps[::-1], strict=True):
            x = self._part("fpn_lateral", level)(source)
            if above is not None:
                x = self._part("p_sum", level)(x, {"up": above})
                x = self._part("p_attention", level)(x / 2 if self.design.average else x)
            above = x
            outputs.append(self._part("fpn_output", level)(x))
        return outputs[::-1]

    def _bottom_up(self, tops: list[Tensor], maps: list[Tensor]) -> list[Tensor]:
        outputs: list[Tensor] = []
        for level, top, source in zip(self.levels, tops, maps, strict=True):
            x = self._part("n_sum", level)(top, {"skip": source, "down": outputs[-1] if outputs else None})
            outputs.append(self._part("n_attention", level)(self._part("n_output", level)(x)))
        return outputs

    def _part(self, name: str, level: int) -> nn.Module:
        return self.get_submodule(f"{name}{level}")

    def _conv(self, inputs: int, size: int, start: str, stride: int = 1) -> nn.Module:
        width, norm = self.design.channels, self.design.norm
        conv = Conv2d(inputs, width, size, stride, size // 2, bias=not norm, norm=get_norm(norm, width))
        c2_xavier_fill(conv)
        if start == "small":
            start_small(conv)
        elif start == "identity":
            conv.weight.data = nn.init.dirac_(torch.empty_like(conv.weight))
        return conv

    def _attention(self, path: str, node: str, level: int) -> nn.Module:
        design, key_pooling = self.design, max(1, self.design.key_stride >> level)
        if design.attention == NONE or path not in PLACEMENTS[design.placement]:
            return nn.Identity()
        if design.attention == EXPERTS:
            return Experts(node, design.experts, design.channels, key_pooling, design.gating)
        return build_attention(design.attention, design.channels, key_pooling)

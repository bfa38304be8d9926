"""SBFPN as a Detectron2 backbone, in the place of FPN."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool, LastLevelP6P7
from torch import Tensor, nn

from mcsam_d2.errors import InputError, check_choice
from mcsam_d2.modeling.layers import use_channels_last
from mcsam_d2.modeling.sbfpn.attention import check_spelling
from mcsam_d2.modeling.sbfpn.gates import Gating
from mcsam_d2.modeling.sbfpn.layer import EXPERTS, NONE, PLACEMENTS, Design, Layer

_MOST_LAYERS = 16


class SBFPN(Layer, Backbone):
    """The first layer itself, so that its parameters have FPN's names, with the others in `stacked`.

    With `convolved_top`, P6 and P7 come from the body's last map, as RetinaNet has them. Else P6 subsamples N5.
    """

    def __init__(
        self, body: Backbone, in_features: Sequence[str], design: Design, layers: int, convolved_top: bool = False
    ) -> None:
        shapes = [body.output_shape()[name] for name in in_features]
        levels = [shape.stride.bit_length() - 1 for shape in shapes]
        super().__init__(1, levels, [shape.channels for shape in shapes], design)
        widths = [design.channels] * len(levels)
        self.stacked = nn.Sequential(*(Layer(number, levels, widths, design) for number in range(2, layers + 1)))
        self.top_block = LastLevelP6P7(shapes[-1].channels, design.channels) if convolved_top else LastLevelMaxPool()
        use_channels_last(self)
        self.bottom_up, self.in_features, self.convolved_top = body, tuple(in_features), convolved_top

    @property
    def size_divisibility(self) -> int:
        return 2 ** self.levels[-1]

    def output_shape(self) -> dict[str, ShapeSpec]:
        levels = range(self.levels[0], self.levels[-1] + self.top_block.num_levels + 1)
        return {f"p{level}": ShapeSpec(channels=self.design.channels, stride=2**level) for level in levels}

    def forward(self, images: Tensor) -> dict[str, Tensor]:  # type: ignore[override]
        unit = self.size_divisibility
        if images.shape[2] % unit or images.shape[3] % unit:
            images = F.pad(images, (0, -images.shape[3] % unit, 0, -images.shape[2] % unit))
        features = self.bottom_up(images)
        return dict(zip(self.output_shape(), self.pyramid([features[name] for name in self.in_features]), strict=True))

    def pyramid(self, maps: list[Tensor]) -> list[Tensor]:
        maps = [x.contiguous(memory_format=torch.channels_last) for x in maps]
        outputs = self.stacked(super().forward(maps))
        return outputs + self.top_block(maps[-1] if self.convolved_top else outputs[-1])


@BACKBONE_REGISTRY.register()
def build_sbfpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> SBFPN:
    design = design_of(cfg)
    body = BACKBONE_REGISTRY.get(cfg.MODEL.SBFPN.BODY)(cfg, input_shape)
    shapes = body.output_shape()
    names = cfg.MODEL.FPN.IN_FEATURES or list(shapes)
    if not set(names) <= shapes.keys() or any(
        shapes[n].stride != shapes[names[0]].stride << i for i, n in enumerate(names)
    ):
        raise InputError(
            f"MODEL.FPN.IN_FEATURES is {names}, and {cfg.MODEL.SBFPN.BODY} gives {', '.join(shapes)}. "
            "Name neighbouring ones in that order, or [] for all."
        )
    return SBFPN(body, names, design, cfg.MODEL.SBFPN.LAYERS, cfg.MODEL.META_ARCHITECTURE.endswith("RetinaNet"))


def design_of(cfg: CfgNode) -> Design:
    """Checked, so that a stock Detectron2 project gets the same messages."""
    fpn, options = cfg.MODEL.FPN, cfg.MODEL.SBFPN
    bodies = [name for name, _ in BACKBONE_REGISTRY if "fpn" not in name]
    check_choice("MODEL.SBFPN.BODY", options.BODY, bodies)
    check_choice("MODEL.SBFPN.PLACEMENT", options.PLACEMENT, PLACEMENTS)
    check_choice("MODEL.FPN.FUSE_TYPE", fpn.FUSE_TYPE, ("sum", "avg"))
    if not 1 <= options.LAYERS <= _MOST_LAYERS:
        raise InputError(f"MODEL.SBFPN.LAYERS is {options.LAYERS}. Use a value from 1 to {_MOST_LAYERS}.")
    if options.ATTENTION not in (NONE, EXPERTS):
        check_spelling(options.ATTENTION, f"MODEL.SBFPN.ATTENTION, which may also be {NONE!r} or {EXPERTS!r},")
    for spelling in options.EXPERTS or [""]:
        check_spelling(spelling, "MODEL.SBFPN.EXPERTS")
    if not options.BOTTOM_UP and (options.SKIPS or (options.ATTENTION != NONE and options.PLACEMENT != "top-down")):
        raise InputError(
            "MODEL.SBFPN.BOTTOM_UP is off, and the skips or the attention lie on that path. "
            "Set SKIPS to False, and ATTENTION to none or PLACEMENT to top-down."
        )
    return Design(
        channels=fpn.OUT_CHANNELS,
        norm=fpn.NORM,
        average=fpn.FUSE_TYPE == "avg",
        bottom_up=options.BOTTOM_UP,
        skips=options.SKIPS,
        attention=options.ATTENTION,
        placement=options.PLACEMENT,
        key_stride=options.KEY_STRIDE,
        experts=tuple(dict.fromkeys(options.EXPERTS)),
        link_gates=options.LINK_GATES,
        gating=Gating(options.GATE_THRESHOLD, options.STATIC, frozenset(options.PRUNED)),
    )

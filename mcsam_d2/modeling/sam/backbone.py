"""The SAM-Mona encoder, aggregator and pyramid as a Detectron2 backbone."""

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn

from mcsam_d2.modeling.precision import uses_bf16
from mcsam_d2.modeling.sam.aggregator import Aggregator
from mcsam_d2.modeling.sam.encoder import SamMonaEncoder
from mcsam_d2.modeling.sam.pyramid import STRIDES, Pyramid
from mcsam_d2.modeling.sam.weights import fingerprint, load_encoder


class SamBackbone(Backbone):
    """Takes RGB images of any size, normalised with ImageNet's mean and deviation."""

    def __init__(
        self, encoder: SamMonaEncoder, *, taps: tuple[int, ...], width: int, detail: int, bf16: bool, base: str
    ) -> None:
        super().__init__()
        self.encoder, self.taps, self.bf16 = encoder, taps, bf16
        self.base_fingerprint = base
        self.aggregator = Aggregator(len(taps), encoder.channels, width, 256)
        self.pyramid = Pyramid(256, detail)
        for part in (self.aggregator, self.pyramid):
            nn.Module.to(part, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if bf16:
            encoder.store_linears_in(torch.bfloat16)

    @property
    def size_divisibility(self) -> int:
        return 32

    def output_shape(self) -> dict[str, ShapeSpec]:
        levels = zip(STRIDES.items(), self.pyramid.channels, strict=True)
        return {name: ShapeSpec(channels=channels, stride=stride) for (name, stride), channels in levels}

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        images = F.pad(images, (0, -images.shape[3] % 16, 0, -images.shape[2] % 16))
        images = images.contiguous(memory_format=torch.channels_last)
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.bf16):
            neck, taps = self.encoder(images, self.taps)
            tokens = self.aggregator(taps)
            levels = self.pyramid(tokens if neck is None else neck + tokens, images)
        return {name: level.float() for name, level in zip(STRIDES, levels, strict=True)}


@BACKBONE_REGISTRY.register()
def build_sam_backbone(cfg: CfgNode, input_shape: ShapeSpec | None = None) -> SamBackbone:
    options = cfg.MODEL.SAM
    sam = load_encoder(options.VARIANT, options.WEIGHTS)
    base = fingerprint(sam)
    encoder = SamMonaEncoder(
        sam,
        depth=options.DEPTH,
        first_adapted=options.MONA.FIRST_BLOCK,
        global_span=options.GLOBAL_SPAN,
        mona_width=options.MONA.WIDTH,
        mona_dropout=options.MONA.DROPOUT,
        checkpointing=cfg.MODEL.ACTIVATION_CHECKPOINTING,
    )
    depth = len(sam.blocks)
    # Without the neck nothing else reads the last block, so the taps count back from it.
    first_tap = 0 if sam.neck is not None else (depth - 1) % 2
    return SamBackbone(
        encoder,
        taps=tuple(range(first_tap, depth, 2)),
        width=options.AGGREGATOR_WIDTH,
        detail=options.DETAIL_WIDTH,
        bf16=uses_bf16(cfg.MODEL.PRECISION, cfg.MODEL.DEVICE),
        base=base,
    )

"""Our own loop over the untouched layers of Detectron2's ResNet, whose blocks know no activation but ReLU."""

import logging
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import Conv2d, FrozenBatchNorm2d, ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, ResNet, build_resnet_backbone
from torch import Tensor, nn

from mcsam_d2.errors import InputError, check_choice
from mcsam_d2.modeling.layers import use_channels_last
from mcsam_d2.modeling.resnet.weights import load_resnet

logger = logging.getLogger(__name__)

Activation = Callable[[Tensor], Tensor]
ACTIVATIONS: dict[str, Activation] = {"relu": F.relu_, "swish": partial(F.silu, inplace=True)}


class ResNetBody(ResNet):
    """The first `frozen` stages, the stem among them, keep the ReLU that they were trained with."""

    def __init__(self, stock: ResNet, activation: Activation, frozen: int) -> None:
        super().__init__(stock.stem, [list(stage) for stage in stock.stages], out_features=list(stock.output_shape()))
        self.activations = [F.relu_ if index < frozen else activation for index in range(1 + len(self.stages))]
        use_channels_last(self)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        x = self.activations[0](_convolve(self.stem.conv1, images.contiguous(memory_format=torch.channels_last)))
        maps = {"stem": (x := F.max_pool2d(x, 3, 2, 1))}
        for name, stage, activation in zip(self.stage_names, self.stages, self.activations[1:], strict=True):
            for block in stage:
                x = _block(block, x, activation)
            maps[name] = x
        return {name: maps[name] for name in self.output_shape()}


def _block(block: nn.Module, x: Tensor, activation: Activation) -> Tensor:
    *inner, last = (conv for name, conv in block.named_children() if name != "shortcut")
    y = x
    for conv in inner:
        y = activation(_convolve(conv, y))
    # Swish here too would shrink what the skips carry, block after block, and little of the pretraining would survive.
    return F.relu_(_convolve(last, y).add_(x if block.shortcut is None else _convolve(block.shortcut, x)))


def _convolve(conv: Conv2d, x: Tensor) -> Tensor:
    weight, bias, norm, stride = conv.weight, conv.bias, conv.norm, conv.stride[0]
    if stride > 1 and conv.kernel_size == (1, 1):  # On narrow maps, oneDNN's backward pass for these corrupts memory.
        x, stride = x[..., ::stride, ::stride].contiguous(memory_format=torch.channels_last), 1
    if isinstance(norm, FrozenBatchNorm2d):  # Folded into the filter, it costs no pass over the map.
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        weight, bias, norm = weight * scale.view(-1, 1, 1, 1), norm.bias - norm.running_mean * scale, None
    x = F.conv2d(x, weight, bias, stride, conv.padding, conv.dilation, conv.groups)
    return x if norm is None else norm(x)


@BACKBONE_REGISTRY.register()
def build_pretrained_resnet_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> ResNet:
    """`build_resnet_backbone`, with the keys WEIGHTS and ACTIVATION of `MODEL.RESNETS`."""
    options = cfg.MODEL.RESNETS
    deformable = any(options.DEFORM_ON_PER_STAGE)
    check_choice("MODEL.RESNETS.ACTIVATION", options.ACTIVATION, ["relu"] if deformable else ACTIVATIONS)
    check_choice("MODEL.RESNETS.DEPTH", options.DEPTH, (18, 34, 50, 101, 152))
    for name in options.OUT_FEATURES:
        check_choice("One of MODEL.RESNETS.OUT_FEATURES", name, ("stem", "res2", "res3", "res4", "res5"))
    if options.DEPTH < 50:
        check_choice("At that depth, MODEL.RESNETS.RES2_OUT_CHANNELS", options.RES2_OUT_CHANNELS, [64])
    stock = build_resnet_backbone(cfg, input_shape)
    if options.WEIGHTS and cfg.MODEL.WEIGHTS:
        logger.warning("MODEL.WEIGHTS goes before MODEL.RESNETS.WEIGHTS. Empty it to start from %s.", options.WEIGHTS)
    elif options.WEIGHTS:
        if options.STRIDE_IN_1X1 or cfg.INPUT.FORMAT != "RGB" or min(cfg.MODEL.PIXEL_STD) <= 1:
            raise InputError(
                f"{options.WEIGHTS} was trained with MODEL.RESNETS.STRIDE_IN_1X1 False, INPUT.FORMAT RGB, "
                "MODEL.PIXEL_MEAN [123.675, 116.28, 103.53] and MODEL.PIXEL_STD [58.395, 57.12, 57.375]. Set those."
            )
        if options.ACTIVATION != "relu" and options.NORM == "FrozenBN":
            logger.warning("Under frozen norms, Swish scrambles pretrained features. Set MODEL.RESNETS.NORM SyncBN.")
        load_resnet(stock, options.WEIGHTS)
    return stock if deformable else ResNetBody(stock, ACTIVATIONS[options.ACTIVATION], cfg.MODEL.BACKBONE.FREEZE_AT)

"""What the query heads take in training and give in prediction."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from mcsam_d2.modeling.masks import BoxedMasks

MASK_STRIDE = 4


@dataclass
class Targets:
    """The objects of one image, in input pixels."""

    classes: Tensor  # (N,)
    boxes_xyxy: Tensor  # (N, 4)
    masks: BoxedMasks
    ignored_xyxy: Tensor  # (M, 4): crowds, and slivers that a crop cut off


@dataclass
class Candidates:
    """The detections of one image before their masks are drawn."""

    classes: Tensor  # (N,)
    scores: Tensor  # (N,)
    mask_logits: Callable[[slice], Tensor]  # (n, H / 4, W / 4), on demand so that only a few exist at one time


@dataclass(frozen=True)
class LossSettings:
    class_weight: float = 2.0
    mask_weight: float = 5.0
    dice_weight: float = 5.0
    no_object_weight: float = 0.1
    points: int = 12544
    oversampling: float = 3.0
    uncertain_share: float = 0.75

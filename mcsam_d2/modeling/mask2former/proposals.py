"""Dense proposals: every pixel-decoder token predicts class scores and a box.

Shapes: B images, S tokens, N objects, K classes, C channels. Boxes are x0, y0, x1, y1 in input pixels.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert, box_iou, generalized_box_iou_loss

from mcsam_d2.modeling.layers import mlp, start_small
from mcsam_d2.modeling.mask2former.positions import cell_centres
from mcsam_d2.modeling.mask2former.structures import Targets

TOKENS_PER_OBJECT = 10
PRIOR_LOGIT = math.log(0.01)  # Nearly every token is background.
_REACH_PX = 22  # From a token to each side of its box, before training.
FINEST_STRIDE = 8


@dataclass
class Proposals:
    tokens: Tensor  # (B, S, C)
    logits: Tensor  # (B, S, K)
    boxes: Tensor  # (B, S, 4)
    centres: Tensor  # (S, 2)


class ProposalHead(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.classify = mlp(width, width, classes)
        self.locate = mlp(width, width, 4)
        nn.init.constant_(self.classify[-1].get_parameter("bias"), PRIOR_LOGIT)
        start_small(self.locate[-1], factor=0)

    def forward(self, levels: list[Tensor]) -> Proposals:
        tokens = torch.cat([level.flatten(2).mT for level in levels], 1)
        shapes, device = [level.shape[2:] for level in levels], tokens.device
        size_px = torch.tensor(shapes[-1][::-1], device=device) * FINEST_STRIDE
        centres = torch.cat([cell_centres(h, w, device) for h, w in shapes]) * size_px
        reach = self.locate(tokens).float().clamp(-4, 4).exp() * _REACH_PX
        boxes = torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], -1)
        return Proposals(tokens, self.classify(tokens).float(), boxes, centres)


def move_boxes(boxes: Tensor, steps: Tensor) -> Tensor:
    """Shift each centre by `steps[:2]` half-sides, and scale the sides by `exp(steps[2:])`."""
    centres, sides = box_convert(boxes, "xyxy", "cxcywh").split(2, -1)
    moved = [centres + steps[..., :2] * sides / 2, sides * steps[..., 2:].clamp(-4, 4).exp()]
    return box_convert(torch.cat(moved, -1), "cxcywh", "xyxy")


@torch.no_grad()
def assign(proposals: Proposals, image: int, target: Targets) -> tuple[Tensor, Tensor, Tensor]:
    """Give each object its best tokens, by overlap, score and closeness. Returns (tokens, objects, box IoU)."""
    centres, sides = box_convert(target.boxes_xyxy, "xyxy", "cxcywh")[:, None].split(2, -1)
    # An object smaller than a token still reaches the tokens around it.
    distance = ((proposals.centres - centres).abs() / (sides / 2).clamp(min=0.75 * FINEST_STRIDE)).amax(-1)
    overlap = box_iou(target.boxes_xyxy, proposals.boxes[image])
    scores = proposals.logits[image].sigmoid().T[target.classes]
    fitness = (overlap**3 + 1e-12) * scores.sqrt() * (1 - distance).clamp(min=0)
    best = fitness.topk(min(TOKENS_PER_OBJECT, fitness.shape[1]))
    wanted = torch.zeros_like(fitness).scatter_(1, best.indices, best.values) > 0
    tokens = wanted.any(0).nonzero()[:, 0]
    if not len(tokens):
        return tokens, tokens, scores.new_zeros(0)
    overlap, objects = overlap.masked_fill(~wanted, -1)[:, tokens].max(0)
    return tokens, objects, overlap


def inside_any(points: Tensor, boxes: Tensor) -> Tensor:
    """`(P,)`: whether each of `points (P, 2)` lies in one of the boxes."""
    return ((points[:, None] > boxes[:, :2]) & (points[:, None] < boxes[:, 2:])).all(-1).any(-1)


def box_loss(boxes: Tensor, truth: Tensor) -> Tensor:
    """Summed over `(N, 4)`. GIoU alone hardly moves a box that is far too small, so the sides' ratios count too."""
    ratios = (boxes[:, 2:] - boxes[:, :2]) / (truth[:, 2:] - truth[:, :2])
    return generalized_box_iou_loss(boxes, truth, "sum") + ratios.log().abs().sum() / 4


def quality_loss(logits: Tensor, quality: Tensor) -> Tensor:
    """Per row of `(..., K)`: cross-entropy towards the quality, less its floor."""
    floor = torch.special.entr(quality) + torch.special.entr(1 - quality)
    return (F.binary_cross_entropy_with_logits(logits, quality, reduction="none") - floor).sum(-1)

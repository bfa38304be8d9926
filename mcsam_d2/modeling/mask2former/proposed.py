"""Our queries: each starts from a dense proposal and attends inside its box. They learn in minutes on a CPU.

No query sees another or the image's extent, so what is learned on crops holds on images of any size.
Shapes: B images, Q queries, K classes, C channels, P points. Boxes are x0, y0, x1, y1 in input pixels.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import batched_nms, box_iou, nms

from mcsam_d2.modeling.layers import mlp, start_small
from mcsam_d2.modeling.mask2former.points import mask_logits, mask_losses, sample
from mcsam_d2.modeling.mask2former.positions import cell_centres, sine_codes
from mcsam_d2.modeling.mask2former.proposals import (
    FINEST_STRIDE,
    PRIOR_LOGIT,
    TOKENS_PER_OBJECT,
    ProposalHead,
    Proposals,
    assign,
    box_loss,
    inside_any,
    move_boxes,
    quality_loss,
)
from mcsam_d2.modeling.mask2former.query_decoder import DecoderLayer, QueryDecoder
from mcsam_d2.modeling.mask2former.structures import MASK_STRIDE, Candidates, LossSettings, Targets

_GRID = 6  # A query sees this many points a side...
_CONTEXT = 1.3  # ...in its box, grown by this factor. Mask losses are taken there too.
_ASSIGNED_QUERIES = 24  # In a training image: tokens that an object chose...
_PREDICTED_QUERIES = 12  # ...and the best-scoring ones, from which the decoder learns to reject false alarms.
_LOWEST_SCORE = 0.03
_NMS_IOU = 0.6
_PROPOSAL_WEIGHT, _BOX_WEIGHT = 2.0, 4.0


@dataclass
class Prediction:
    logits: Tensor  # (..., K)
    boxes: Tensor  # (..., 4)
    embeddings: Tensor  # (..., C)
    shapes: Tensor  # (..., 6): a quadratic over the box, added to the mask logits


class ProposedQueries(nn.Module):
    def __init__(self, *, classes: int, queries: int, width: int, loss: LossSettings, **sizes: int) -> None:
        super().__init__()
        self.most_queries, self.loss = queries, loss
        self.propose = ProposalHead(width, classes)
        self.code_box = mlp(4, width, width)
        self.decoder = QueryDecoder(width=width, **sizes, logits=classes, self_attention=False)
        self.geometry = mlp(width, width, 4 + 6)
        nn.init.constant_(self.decoder.classify.bias, PRIOR_LOGIT / 2)
        start_small(self.geometry[-1], factor=0)
        for layer in self.decoder.modules():
            if isinstance(layer, DecoderLayer):
                start_small(layer.cross_attention.output, layer.ffn[-1])

    def forward(self, levels: list[Tensor], proposals: Proposals, chosen: Tensor) -> list[Prediction]:
        """Refine the tokens `chosen (B, Q)`; one prediction of `(B, Q, ...)` for each layer."""
        x = proposals.tokens.take_along_dim(chosen[..., None], 1)
        boxes = proposals.boxes.take_along_dim(chosen[..., None], 1)
        batch, queries, width = x.shape
        size_px = boxes.new_tensor(levels[-1].shape[:1:-1]) * FINEST_STRIDE
        grid = cell_centres(_GRID, _GRID, x.device)
        key_codes = sine_codes(_GRID, _GRID, width, x.device, temperature=10)
        outputs = []
        for index, layer in enumerate(self.decoder.layers):
            level = (index - len(self.decoder.layers)) % len(levels)  # The last layer sees the finest level.
            boxes = boxes.detach()
            keys = sample(levels[level].float(), (_spread(grid, boxes) / size_px).flatten(1, 2))
            keys = keys.mT.reshape(batch * queries, len(grid), width) + key_codes
            sides = boxes[..., 2:] - boxes[..., :2]
            offsets = (proposals.centres[chosen] - boxes[..., :2]) / sides - 0.5
            x = x + self.code_box(torch.cat([offsets, (sides / 48).log()], -1))
            x = layer(x.view(-1, 1, width), self.decoder.level_codes[level], keys, key_codes).view_as(x)
            logits, embeddings = self.decoder(x)
            steps, shapes = self.geometry(x).float().split([4, 6], -1)
            boxes = move_boxes(boxes, steps / 2)
            outputs.append(Prediction(logits, boxes, embeddings, shapes))
        return outputs

    def candidates(self, features: Tensor, levels: list[Tensor], threshold: float) -> list[Candidates]:
        proposals = self.propose(levels)
        chosen, classes = [], []
        for logits, boxes in zip(proposals.logits, proposals.boxes, strict=True):
            scores = logits.sigmoid()
            token, kind = (scores > _LOWEST_SCORE).nonzero().T
            best = scores[token, kind].argsort(descending=True)[: 30 * self.most_queries]  # Bounds the time of NMS.
            token, kind = token[best], kind[best]
            keep = batched_nms(boxes[token], scores[token, kind], kind, _NMS_IOU)[: self.most_queries]
            chosen.append(token[keep])
            classes.append(kind[keep])
        output = self(levels, proposals, _padded(chosen))[-1]
        found = []
        for image, (token, kind) in enumerate(zip(chosen, classes, strict=True)):
            query = torch.arange(len(token), device=token.device)
            first, second = proposals.logits[image, token, kind], output.logits[image, query, kind]
            scores = (first.sigmoid() * second.sigmoid()).sqrt()
            query = query[scores >= threshold]
            logits = partial(_dense_logits, _select(output, image, query), features[image].float())
            found.append(Candidates(kind[query], scores[query], logits))
        return found

    def losses(
        self, features: Tensor, levels: list[Tensor], targets: list[Targets], objects_per_image: float
    ) -> dict[str, Tensor]:
        proposals = self.propose(levels)
        objects = len(targets) * objects_per_image or 1
        totals = dict.fromkeys(("proposal", "box", "class", "mask", "dice"), proposals.logits.new_zeros(()))
        picks = []
        for image, (logits, boxes, target) in enumerate(zip(proposals.logits, proposals.boxes, targets, strict=True)):
            tokens, owners, overlap = assign(proposals, image, target)
            quality = torch.zeros_like(logits).index_put_((tokens, target.classes[owners]), overlap)
            counted = (~inside_any(proposals.centres, target.ignored_xyxy)).index_fill_(0, tokens, True)
            share = 1 / (objects * TOKENS_PER_OBJECT)
            _add(totals, share, "proposal", _PROPOSAL_WEIGHT * quality_loss(logits, quality)[counted].sum())
            _add(totals, share, "box", _BOX_WEIGHT * box_loss(boxes[tokens], target.boxes_xyxy[owners]))
            picks.append(_training_queries(logits.detach(), boxes.detach(), counted, tokens, owners, target))

        outputs = self(levels, proposals, _padded([tokens for tokens, _ in picks]))
        with torch.autocast(features.device.type, enabled=False):
            for image, (feature, (_, owners), target) in enumerate(zip(features.float(), picks, targets, strict=True)):
                # An image weighs as much as its objects, however many queries stand for them.
                share = max(len(target.classes), 1) / max(int((owners >= 0).sum()), TOKENS_PER_OBJECT) / objects
                for output in outputs:
                    queries = _select(output, image, slice(len(owners)))
                    for name, loss in self._query_losses(queries, owners, feature, target).items():
                        _add(totals, share / len(outputs), name, loss)
        return {f"loss_{name}": total for name, total in totals.items()}

    def _query_losses(
        self, queries: Prediction, owners: Tensor, features: Tensor, target: Targets
    ) -> dict[str, Tensor]:
        """`owners (Q,)` holds each query's object, or -1."""
        (positive,) = (owners >= 0).nonzero().T
        owners, matched = owners[positive], _select(queries, positive)
        boxes = target.boxes_xyxy[owners]
        side = math.isqrt(self.loss.points)
        jitter = (torch.rand(len(owners), 1, 2, device=boxes.device) - 0.5) / side
        # Only around the predicted box: a mask cannot mend a poor box, and trying to drowns out the other losses.
        points = _spread(cell_centres(side, side, boxes.device) + jitter, matched.boxes.detach())
        size_px = boxes.new_tensor(features.shape[:0:-1]) * MASK_STRIDE
        logits = mask_logits(matched.embeddings, features)
        logits = sample(logits[:, None], points / size_px, "border")[:, 0] + _box_prior(matched, points)
        truth = target.masks.sample(points, owners)
        cross_entropy, dice = mask_losses(logits, truth)
        # The class score learns the mask's IoU, so that better masks rank higher.
        drawn = (logits > 0).float()
        point_area = (points[:, -1] - points[:, 0]).prod(1) / (side - 1) ** 2
        shared = (drawn * truth).sum(1)
        whole = (target.masks.areas().to(owners.device)[owners] / point_area).maximum(truth.sum(1))
        overlap = shared / (drawn.sum(1) + whole - shared).clamp(min=1)
        quality = torch.zeros_like(queries.logits).index_put_((positive, target.classes[owners]), overlap)
        return {
            "class": self.loss.class_weight * quality_loss(queries.logits, quality).sum(),
            "box": _BOX_WEIGHT * box_loss(matched.boxes, boxes),
            "mask": self.loss.mask_weight * cross_entropy,
            "dice": self.loss.dice_weight * dice,
        }


def _add(totals: dict[str, Tensor], share: float, name: str, loss: Tensor) -> None:
    totals[name] = totals[name] + share * loss


def _training_queries(
    logits: Tensor, boxes: Tensor, counted: Tensor, tokens: Tensor, owners: Tensor, target: Targets
) -> tuple[Tensor, Tensor]:
    """The tokens that become queries in one image, and the object of each (-1: none)."""
    drawn = torch.randperm(len(tokens), device=tokens.device)[:_ASSIGNED_QUERIES]
    scores, best = logits.amax(1).masked_fill(~counted, -math.inf).topk(min(10 * _PREDICTED_QUERIES, len(logits)))
    best = best[nms(boxes[best], scores, _NMS_IOU)[:_PREDICTED_QUERIES]]
    # The first column stands for "no object" and wins below an IoU of 0.5.
    nearest = F.pad(box_iou(boxes[best], target.boxes_xyxy), (1, 0), value=0.5).argmax(1) - 1
    return torch.cat([tokens[drawn], best]), torch.cat([owners[drawn], nearest])


def _padded(tokens: list[Tensor]) -> Tensor:
    # One spare column, so that a batch without any query still has a shape to work on.
    return F.pad(pad_sequence(tokens, batch_first=True), (0, 1))


def _select(prediction: Prediction, *index: int | slice | Tensor) -> Prediction:
    return Prediction(*(field[index] for field in vars(prediction).values()))


def _spread(grid: Tensor, boxes: Tensor) -> Tensor:
    """`(..., P, 2)`: the points of a unit grid, laid over each box and its context."""
    low, high = boxes[..., None, :2], boxes[..., None, 2:]
    return (low + high) / 2 + (grid - 0.5) * ((high - low) * _CONTEXT + MASK_STRIDE)


def _box_prior(queries: Prediction, points: Tensor) -> Tensor:
    """`(Q, P)` logits: the query's own quadratic, and a penalty that grows outside its box and keeps neighbours out."""
    low, high = queries.boxes.detach()[:, None].split(2, -1)
    u, v = ((2 * points - low - high) / (high - low + 2)).unbind(-1)
    outside = (u.abs().maximum(v.abs()) - 1).clamp(min=0)
    u, v = u.clamp(-1.5, 1.5), v.clamp(-1.5, 1.5)
    a, b, c, d, e, f = 4 * queries.shapes.T[..., None]
    return a + u * (b + c * u + d * v) + v * (e + f * v) - 8 * outside * (1 + 4 * outside)


def _dense_logits(queries: Prediction, features: Tensor, part: slice) -> Tensor:
    queries, (height, width) = _select(queries, part), features.shape[1:]
    points = cell_centres(height, width, features.device) * features.new_tensor([width, height]) * MASK_STRIDE
    return mask_logits(queries.embeddings, features) + _box_prior(queries, points).view(-1, height, width)

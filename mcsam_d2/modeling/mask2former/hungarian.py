"""Mask2Former's loss for learned queries: Hungarian matching, then class and point-sampled mask losses.

Shapes: B images, Q queries, K classes, C channels. Everything here is fp32.
"""

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from mcsam_d2.modeling.mask2former.points import mask_costs, mask_logits, mask_losses, sample, uncertain_points
from mcsam_d2.modeling.mask2former.structures import MASK_STRIDE, LossSettings, Targets


def hungarian_losses(
    class_logits: Tensor,
    embeddings: Tensor,
    features: Tensor,
    targets: list[Targets],
    settings: LossSettings,
    objects_per_image: float,
) -> dict[str, Tensor]:
    """One layer's losses: `class_logits (B, Q, K + 1)` and `embeddings (B, Q, C)` on `features (B, C, H, W)`.

    They are normalised by `objects_per_image`, not by this batch's own count, so that accumulated steps add up.
    """
    batch, queries, no_object = len(targets), class_logits.shape[1], class_logits.shape[2] - 1
    size_px = features.new_tensor([features.shape[3], features.shape[2]]) * MASK_STRIDE
    labels = torch.full((batch, queries), no_object, device=features.device)
    cross_entropy = dice = embeddings.new_zeros(())
    for image, (embedding, feature, target) in enumerate(zip(embeddings, features, targets, strict=True)):
        if not len(target.classes):
            continue
        chosen, objects = match(class_logits[image], embedding, feature, target, size_px, settings)
        labels[image, chosen] = target.classes[objects]
        logits = mask_logits(embedding[chosen], feature)  # Only matched queries get a dense mask.
        points = uncertain_points(logits, settings.points, settings.oversampling, settings.uncertain_share)
        losses = mask_losses(sample(logits[:, None], points)[:, 0], target.masks.sample(points * size_px, objects))
        cross_entropy, dice = cross_entropy + losses[0], dice + losses[1]

    weights = features.new_tensor([1.0] * no_object + [settings.no_object_weight])
    matched = min(objects_per_image, queries)
    classes = F.cross_entropy(class_logits.flatten(0, 1), labels.flatten(), weights, reduction="sum")
    classes = classes / (batch * (matched + settings.no_object_weight * (queries - matched)))
    masks = batch * objects_per_image or 1
    return {
        "loss_class": settings.class_weight * classes,
        "loss_mask": settings.mask_weight * cross_entropy / masks,
        "loss_dice": settings.dice_weight * dice / masks,
    }


@torch.no_grad()
def match(
    class_logits: Tensor, embeddings: Tensor, features: Tensor, target: Targets, size_px: Tensor, settings: LossSettings
) -> tuple[Tensor, Tensor]:
    """The cheapest one-to-one pairing in one image, as (queries, objects)."""
    device = features.device
    points = torch.rand(1, settings.points, 2, device=device)
    logits = sample(mask_logits(embeddings, features)[None], points)[0]
    truth = target.masks.sample(points * size_px, torch.arange(len(target.classes), device=device))
    cross_entropy, dice = mask_costs(logits, truth)
    cost = settings.mask_weight * cross_entropy + settings.dice_weight * dice
    cost -= settings.class_weight * class_logits.softmax(-1)[:, target.classes]
    # A NaN must reach the loss, where the trainer skips the step, and not stop the solver.
    queries, objects = linear_sum_assignment(cost.nan_to_num(1e9, 1e9, -1e9).cpu())
    return torch.from_numpy(queries).to(device), torch.from_numpy(objects).to(device)

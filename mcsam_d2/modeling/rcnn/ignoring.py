"""Keep crowd regions, and slivers that a crop cut off, from being taught as background, as Detectron2 would."""

import torch
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, Instances, pairwise_iou
from torch import Tensor

_OBJECT_IOU = 0.5


def targets_of(item: dict, device: torch.device) -> Instances:
    """Its `_ignored_xyxy` is no field, as it has another length."""
    targets = item["instances"].to(device)
    targets._ignored_xyxy = item.get("ignored_xyxy", torch.zeros(0, 4)).to(device)
    return targets


def ignore_anchors(anchors: list[Boxes], labels: list[Tensor], targets: list[Instances], background: int) -> None:
    """Relabel as -1 the background anchors whose centre lies in an ignored region."""
    for own, image in zip(labels, targets, strict=True):
        if len(image._ignored_xyxy):
            own.masked_fill_((own == background) & _inside(Boxes.cat(anchors), image._ignored_xyxy), -1)


def without_ignored(proposals: Instances, targets: Instances) -> Instances:
    if not len(targets._ignored_xyxy):
        return proposals
    matched = (pairwise_iou(proposals.proposal_boxes, targets.gt_boxes) >= _OBJECT_IOU).any(1)
    return proposals[matched | ~_inside(proposals.proposal_boxes, targets._ignored_xyxy)]


class IgnoringRPN(RPN):
    def label_and_sample_anchors(
        self, anchors: list[Boxes], gt_instances: list[Instances]
    ) -> tuple[list[Tensor], list[Tensor]]:
        labels, boxes = super().label_and_sample_anchors(anchors, gt_instances)
        ignore_anchors(anchors, labels, gt_instances, background=0)
        return labels, boxes


def _inside(boxes: Boxes, regions_xyxy: Tensor) -> Tensor:
    centres = boxes.get_centers()[:, None]
    return ((centres > regions_xyxy[:, :2]) & (centres < regions_xyxy[:, 2:])).all(2).any(1)

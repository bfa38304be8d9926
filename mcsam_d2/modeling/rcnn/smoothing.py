"""Label smoothing for the box heads, which Detectron2 lacks."""

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.modeling import FastRCNNOutputLayers, StandardROIHeads
from detectron2.structures import Instances
from torch import Tensor, nn


class SmoothedOutputs(FastRCNNOutputLayers):
    smoothing = 0.0

    def losses(self, predictions: tuple[Tensor, Tensor], proposals: list[Instances]) -> dict[str, Tensor]:
        losses = super().losses(predictions, proposals)
        if len(predictions[0]):
            classes = torch.cat([image.gt_classes for image in proposals])
            losses["loss_cls"] = F.cross_entropy(predictions[0], classes, label_smoothing=self.smoothing)
        return losses


def smooth_labels(heads: StandardROIHeads, cfg: CfgNode) -> None:
    """Replace the untrained predictor, or those of a cascade."""

    def smoothed(head: nn.Module, predictor: FastRCNNOutputLayers) -> SmoothedOutputs:
        outputs = SmoothedOutputs(cfg, head.output_shape, box2box_transform=predictor.box2box_transform)
        outputs.smoothing = cfg.MODEL.ROI_HEADS.LABEL_SMOOTHING
        return outputs

    if isinstance(heads.box_predictor, nn.ModuleList):
        heads.box_predictor = nn.ModuleList(map(smoothed, heads.box_head, heads.box_predictor))
    else:
        heads.box_predictor = smoothed(heads.box_head, heads.box_predictor)

"""Carry a trained model over to other classes."""

from collections.abc import Iterator
from dataclasses import replace

from detectron2.config import CfgNode
from torch import nn

from mcsam_d2.inference.model_file import ModelFile


def for_classes(stored: ModelFile, model: nn.Module, cfg: CfgNode) -> ModelFile:
    """`stored` with the class layers of `model`, which is untrained. A class of the same name keeps its rows."""
    names = cfg.MODEL.CLASS_NAMES
    before = list(stored.settings.get("MODEL.CLASS_NAMES", names))
    kept = {row: before.index(name) for row, name in enumerate(names) if name in before}
    tensors = dict(stored.tensors)
    for path, groups, others in _class_layers(model, cfg):
        for key, fresh in model.get_submodule(path).named_parameters(prefix=path):
            rows = fresh.detach().cpu().reshape(groups, len(names) + others, -1).clone()
            trained = tensors.get(key)
            if trained is not None and trained.numel() == rows[:, 0].numel() * (
                len(before) + others
            ):  # Or loading says.
                trained = trained.reshape(groups, len(before) + others, -1).to(rows.dtype)
                rows[:, list(kept)] = trained[:, list(kept.values())]
                rows[:, len(names) :] = trained[:, len(before) :]
                tensors[key] = rows.view(fresh.shape)
    return replace(stored, tensors=tensors)


def _class_layers(model: nn.Module, cfg: CfgNode) -> Iterator[tuple[str, int, int]]:
    """Each one's path, how often its outputs run through the classes, and its rows for "no object" after them."""
    classes, options = len(cfg.MODEL.CLASS_NAMES), cfg.MODEL
    for name, module in model.named_modules():
        if name.endswith(".classify"):
            layers = [item for item in module.named_modules(prefix=name) if isinstance(item[1], nn.Linear)]
            yield layers[-1][0], 1, layers[-1][1].out_features - classes
        elif name == "head.cls_score":  # RetinaNet's, with the classes of each anchor in turn.
            yield name, module.out_channels // classes, 0
        elif name.endswith(".cls_score"):
            yield name, 1, 1
        elif name.startswith("roi_heads.") and name.endswith(".bbox_pred"):
            yield from [(name, 1, 0)] * (not options.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG)
        elif name.endswith("mask_head.predictor") and not options.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK:
            yield name, 1, 0

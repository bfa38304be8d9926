"""The optimizer, and its schedule: a linear warm-up, then a cosine to zero."""

import math

import torch
from detectron2.config import CfgNode
from torch import nn

from mcsam_d2.engine.muon import Muon


def build_optimizer(model: nn.Module, cfg: CfgNode) -> torch.optim.AdamW:
    groups: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            # Only weight matrices and filters decay: not biases, norms, scales or embeddings.
            decays = parameter.dim() > 1 and name.endswith("weight")
            groups.setdefault((".adapters." in name, decays), []).append(parameter)
    return (Muon if cfg.SOLVER.OPTIMIZER == "muon" else torch.optim.AdamW)(
        [
            {"params": parameters, "adapter": adapter, "weight_decay": cfg.SOLVER.WEIGHT_DECAY * decays}
            for (adapter, decays), parameters in sorted(groups.items())
        ],
        betas=cfg.SOLVER.BETAS,
        fused=True,
    )


def set_rate(optimizer: torch.optim.Optimizer, cfg: CfgNode, step: int) -> float:
    """The rate is a function of the step alone, so there is no state to resume."""
    steps = cfg.SOLVER.MAX_ITER
    warmup = round(cfg.SOLVER.WARMUP_FRACTION * steps)
    share = (step + 1) / warmup if step < warmup else (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    rate = cfg.SOLVER.BASE_LR * share
    for group in optimizer.param_groups:
        group["lr"] = rate * (cfg.SOLVER.ADAPTER_LR_FACTOR if group["adapter"] else 1)
    return rate

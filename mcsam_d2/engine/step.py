"""One optimizer step, accumulated over passes and processes."""

import math
from collections import defaultdict

import torch
import torch.distributed as dist
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch import nn


def take_step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: list[dict], cfg: CfgNode) -> dict[str, float]:
    """Return the losses. If `total_loss` is not finite, the model and the optimizer were left as they were."""
    size, per_pass = cfg.SOLVER.IMS_PER_BATCH, cfg.SOLVER.IMS_PER_PASS
    objects_per_image = sum(comm.all_gather(sum(len(item["instances"]) for item in batch))) / size
    optimizer.zero_grad()
    # Running statistics, as of batch norm, change in the forward pass.
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    sums: dict[str, torch.Tensor | float] = defaultdict(float)
    for start in range(0, len(batch), per_pass):
        part = batch[start : start + per_pass]
        losses = {name: loss * (len(part) / size) for name, loss in model(part, objects_per_image).items()}
        sum(losses.values()).backward()
        for name, loss in losses.items():
            sums[name] += loss.detach()

    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if comm.get_world_size() > 1:
        _sum_gradients(parameters)
    clip = cfg.SOLVER.CLIP_GRADIENTS
    norm = float(nn.utils.clip_grad_norm_(parameters, clip.CLIP_VALUE if clip.ENABLED else math.inf))
    shares = comm.all_gather({name: float(loss) for name, loss in sums.items()})
    totals = {name: sum(share.get(name, 0) for share in shares) for name in sums}
    total = sum(totals.values()) if math.isfinite(norm) else math.nan
    if math.isfinite(total):
        optimizer.step()
    else:
        for name, before in buffers.items():
            model.get_buffer(name).copy_(before)
    return {"total_loss": total, **totals, "grad_norm": norm}


def _sum_gradients(parameters: list[nn.Parameter]) -> None:
    # One exchange for each step. Unlike DistributedDataParallel, it copes with a process whose images were all empty.
    flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])
    dist.all_reduce(flat)
    for parameter, gradient in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
        parameter.grad = torch.empty_like(parameter).copy_(gradient.view_as(parameter))

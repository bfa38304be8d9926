"""Keep the models of several processes the same."""

import torch
import torch.distributed as dist
from detectron2.layers import NaiveSyncBatchNorm
from torch import nn


def sum_gradients(parameters: list[nn.Parameter]) -> None:
    # One exchange for each step. Unlike DistributedDataParallel, it copes with a process whose images were all empty.
    flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])
    dist.all_reduce(flat)
    for parameter, gradient in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
        parameter.grad = torch.empty_like(parameter).copy_(gradient.view_as(parameter))


def share_buffers(model: nn.Module) -> None:
    """All take the first process's running statistics, which are the ones that get saved."""
    buffers = [buffer for buffer in model.buffers() if buffer.dtype == torch.float32]
    flat = torch.cat([buffer.flatten() for buffer in buffers])
    dist.broadcast(flat, 0)
    for buffer, values in zip(buffers, flat.split([buffer.numel() for buffer in buffers]), strict=True):
        buffer.copy_(values.view_as(buffer))


def sync_norms_on_cpus(model: nn.Module) -> None:
    """torch's synchronised batch norm needs GPUs. Detectron2's has the same state, but no care for bf16."""
    for parent in list(model.modules()):
        for name, norm in list(parent.named_children()):
            if isinstance(norm, nn.SyncBatchNorm | NaiveSyncBatchNorm):
                naive = NaiveSyncBatchNorm(norm.num_features, norm.eps, norm.momentum)
                naive.load_state_dict(norm.state_dict())
                naive.weight, naive.bias = norm.weight, norm.bias
                naive.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
                setattr(parent, name, naive)

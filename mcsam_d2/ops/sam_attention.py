"""SAM's attention with decomposed relative positions, without its tokens x tokens bias.

Shapes: G groups (images x windows x heads), Q queries, D channels of a head, and keys on a KH x KW grid.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

_BLOCK_SCORES = 1 << 21  # Scores held at one time on a CPU: small enough to stay in cache and be reused.


def sam_attention(q: Tensor, k: Tensor, v: Tensor, table_h: Tensor, table_w: Tensor) -> Tensor:
    """Attend from `q (G, QH, QW, D)` to `k, v (G, KH, KW, D)`; the two grids share their top-left corner.

    The tables hold one row for each offset, with offset zero in the middle. Returns `(G, QH, QW, D)`.
    """
    rows = torch.einsum("ghwd,hkd->ghwk", q, _offsets(table_h, q.shape[1], k.shape[1]))
    columns = torch.einsum("ghwd,wkd->ghwk", q, _offsets(table_w, q.shape[2], k.shape[2]))
    attend = folded_attention if q.is_cuda else BlockedAttention.apply
    return attend(*(x.flatten(1, 2) for x in (q * q.shape[-1] ** -0.5, k, v, rows, columns))).view(q.shape)


def _offsets(table: Tensor, queries: int, keys: int) -> Tensor:
    # Cropped, not resized, so that an offset means the same at every input size.
    steps = torch.arange(keys, device=table.device)
    return table[steps[:queries, None] - steps + len(table) // 2]


def folded_attention(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Append the position terms to q and one-hot row and column codes to k, so that a fused kernel needs no bias."""
    height, width = rows.shape[-1], columns.shape[-1]
    key = torch.arange(height * width, device=q.device)
    codes = torch.cat([F.one_hot(key // width, height), F.one_hot(key % width, width)], 1).to(k.dtype)
    aligned = (0, -(q.shape[-1] + height + width) % 8)  # Fused kernels want multiples of 8 channels.
    q = F.pad(torch.cat([q, rows, columns], -1), aligned)
    k = F.pad(torch.cat([k, codes.expand(len(k), -1, -1)], -1), aligned)
    return F.scaled_dot_product_attention(q[None], k[None], v[None], scale=1.0)[0].contiguous()


class BlockedAttention(torch.autograd.Function):
    """Plain products over blocks of queries: on a CPU, the folded form's wider product costs more than it saves.

    The backward pass recomputes each block. All blocks share their buffers, or the heap would fragment by gigabytes.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        out = q.new_empty(q.shape)
        for at, probabilities, _ in _blocks(q, k, rows, columns):
            torch.bmm(probabilities, v[at[0]], out=out[at])
        ctx.save_for_backward(q, k, v, rows, columns, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        q, k, v, rows, columns, out = ctx.saved_tensors
        d_q, d_k, d_v, d_rows, d_columns = (x.new_zeros(x.shape) for x in (q, k, v, rows, columns))
        mean = (grad * out).sum(-1, keepdim=True)
        for at, probabilities, d_scores in _blocks(q, k, rows, columns):
            groups = at[0]
            d_v[groups].baddbmm_(probabilities.mT, grad[at])
            torch.bmm(grad[at], v[groups].mT, out=d_scores).sub_(mean[at]).mul_(probabilities)
            torch.bmm(d_scores, k[groups], out=d_q[at])
            d_k[groups].baddbmm_(d_scores.mT, q[at])
            grid = d_scores.unflatten(-1, (rows.shape[-1], -1))
            d_rows[at], d_columns[at] = grid.sum(-1), grid.sum(-2)
        return d_q, d_k, d_v, d_rows, d_columns


def _blocks(
    q: Tensor, k: Tensor, rows: Tensor, columns: Tensor
) -> Iterator[tuple[tuple[slice, slice], Tensor, Tensor]]:
    """For each block: its groups and queries, its attention probabilities, and a spare buffer of their shape."""
    keys = k.shape[1]
    queries = min(q.shape[1], max(1, _BLOCK_SCORES // keys))
    groups = min(len(q), max(1, _BLOCK_SCORES // (queries * keys)))
    buffers = q.new_empty(2, groups * queries * keys)
    for group, query in product(range(0, len(q), groups), range(0, q.shape[1], queries)):
        at = slice(group, group + groups), slice(query, query + queries)
        size = q[at].shape[:2]
        scores, probabilities = buffers[:, : size.numel() * keys].unflatten(1, (*size, keys))
        torch.add(rows[at][..., :, None], columns[at][..., None, :], out=scores.unflatten(-1, (rows.shape[-1], -1)))
        yield at, torch.softmax(scores.baddbmm_(q[at], k[at[0]].mT), -1, out=probabilities), scores

"""SAM's attention with decomposed relative positions, without its tokens x tokens bias.

Shapes: G groups (images x windows x heads), Q queries, D channels of a head, and keys on a KH x KW grid.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_BLOCK_SCORES = 1 << 21  # Scores held at one time on a CPU: small enough to stay in cache and be reused.
_KEPT_KEYS = 1024  # Up to this many keys, keeping the probabilities for backward is cheaper than recomputing them.


def sam_attention(q: Tensor, k: Tensor, v: Tensor, table_h: Tensor, table_w: Tensor) -> Tensor:
    """Attend from `q (G, QH, QW, D)` to `k, v (G, KH, KW, D)`; the two grids share their top-left corner.

    The tables hold one row for each offset, with offset zero in the middle. Returns `(G, QH, QW, D)`.
    """
    rows = torch.einsum("ghwd,hkd->ghwk", q, _offsets(table_h, q.shape[1], k.shape[1]))
    columns = torch.einsum("ghwd,wkd->ghwk", q, _offsets(table_w, q.shape[2], k.shape[2]))
    attend = folded_attention if q.is_cuda else blocked_attention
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


def blocked_attention(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Plain products over blocks of queries: on a CPU, the folded form's wider product costs more than it saves."""
    keys = k.shape[1]
    queries = min(q.shape[1], max(1, _BLOCK_SCORES // keys))
    groups = max(1, _BLOCK_SCORES // (queries * keys))
    recompute = q.requires_grad and keys > _KEPT_KEYS
    outputs = []
    for k_part, v_part, *by_query in zip(*(x.split(groups) for x in (k, v, q, rows, columns)), strict=True):
        blocks = [
            checkpoint(_attend, k_part, v_part, *block, use_reentrant=False, preserve_rng_state=False)
            if recompute
            else _attend(k_part, v_part, *block)
            for block in zip(*(x.split(queries, 1) for x in by_query), strict=True)
        ]
        outputs.append(torch.cat(blocks, 1))
    return torch.cat(outputs)


def _attend(k: Tensor, v: Tensor, q: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    bias = (rows[..., :, None] + columns[..., None, :]).flatten(2)
    return torch.baddbmm(bias, q, k.mT).softmax(-1) @ v

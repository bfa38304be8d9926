"""The SAM-Mona encoder: our own loop over the untouched blocks of a frozen stock encoder.

Token maps are `(B, H, W, C)`.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from segment_anything.modeling import ImageEncoderViT
from segment_anything.modeling.image_encoder import Attention, Block
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mcsam_d2.modeling.sam.ablations import Bottleneck, Lora
from mcsam_d2.modeling.sam.mona import Mona
from mcsam_d2.ops.sam_attention import sam_attention

NATIVE_TOKENS = 64  # The side of SAM's token map at 1024 px.
ADAPTERS = ("mona", "adapter", "lora", "none")


class SamMonaEncoder(nn.Module):
    """Two Mona adapters to a block, one after each residual sum.

    Args:
        adapter: one of `ADAPTERS`. The others are those that the paper compares Mona with.
        depth: run only this many blocks (0: all). A shortened encoder has no neck.
        first_adapted: the first block with adapters, from 0. The backward pass stops there.
    """

    def __init__(
        self,
        sam: ImageEncoderViT,
        *,
        adapter: str = "mona",
        depth: int = 0,
        first_adapted: int = 0,
        mona_width: int = 64,
        mona_dropout: float = 0.1,
        lora_rank: int = 16,
        lora_alpha: float = 32,
        checkpointing: bool = False,
    ) -> None:
        super().__init__()
        self.sam = sam.requires_grad_(False)
        if 0 < depth < len(sam.blocks):
            sam.blocks, sam.neck = sam.blocks[:depth], None
        self.channels: int = sam.pos_embed.shape[-1]
        self.checkpointing = checkpointing
        kinds: dict[str, Callable] = {"mona": partial(Mona, dropout=mona_dropout), "adapter": Bottleneck}
        make = kinds.get(adapter, nn.Identity)
        self.adapters = nn.ModuleList(
            make(self.channels, mona_width) if index >= 2 * first_adapted else nn.Identity()
            for index in range(2 * len(sam.blocks))
        )
        adapted = [sam.patch_embed] * (not first_adapted) + [*sam.blocks[first_adapted:], sam.neck]
        self.lora = Lora(filter(None, adapted) if adapter == "lora" else (), lora_rank, lora_alpha)

    def store_linears_in(self, dtype: torch.dtype) -> None:
        """Cast the frozen linears once; autocast would cast them at every call. The residual stream stays fp32."""
        for module in self.sam.blocks.modules():
            if isinstance(module, nn.Linear):
                module.to(dtype)

    def forward(self, images: Tensor, taps: tuple[int, ...] = ()) -> tuple[Tensor, list[Tensor]]:
        """The output, after any neck, and those of the blocks `taps` (from 0), all `(B, C, H / 16, W / 16)`."""
        tapped = []
        for index, x in enumerate(self._maps(self.lora(self.sam.patch_embed.proj, images).permute(0, 2, 3, 1))):
            last = x.permute(0, 3, 1, 2)
            if index in taps:
                tapped.append(last)
        for layer in self.sam.neck or ():
            last = self.lora(layer, last)
        return last, tapped

    def _maps(self, patches: Tensor) -> Iterator[Tensor]:
        """Each block's output."""
        x = (patches + self._positions(*patches.shape[1:3])).contiguous()
        for index in range(len(self.sam.blocks)):
            x = self._run(self._block, x, index)
            yield x

    def _run(self, block: Callable[..., Tensor], *inputs: object) -> Tensor:
        if self.checkpointing and torch.is_grad_enabled():
            return checkpoint(block, *inputs, use_reentrant=False)
        return block(*inputs)

    def _positions(self, height: int, width: int) -> Tensor:
        # Cropped, not resized, so that a token keeps its meaning at any size; mirrored past 1024 px, so without a jump.
        forth = torch.arange(NATIVE_TOKENS, device=self.sam.pos_embed.device)
        mirrored = torch.cat([forth, forth.flip(0)]).repeat(max(height, width) // (2 * NATIVE_TOKENS) + 1)
        return self.sam.pos_embed[:, mirrored[:height, None], mirrored[:width]]

    def _block(self, x: Tensor, index: int) -> Tensor:
        block, after_attention, after_mlp = (
            self.sam.blocks[index],
            self.adapters[2 * index],
            self.adapters[2 * index + 1],
        )
        x = after_attention(x + self._attention(block.attn, block.norm1(x), block.window_size))
        return after_mlp(x + self._mlp(block, x))

    def _mlp(self, block: Block, x: Tensor) -> Tensor:
        return self.lora(block.mlp.lin2, block.mlp.act(self.lora(block.mlp.lin1, block.norm2(x))))

    def _attention(self, attention: Attention, x: Tensor, window: int) -> Tensor:
        heights, widths = (_parts(side, window) for side in x.shape[1:3])
        strips, whole = [], self.lora(attention.qkv, x)
        # Whole windows and the cut ones at the right and bottom go separately, so that no query is padding.
        for strip, (_, height) in zip(whole.split([n for n, _ in heights], 1), heights, strict=True):
            regions = zip(strip.split([n for n, _ in widths], 2), widths, strict=True)
            strips.append(_join([_windows(attention, qkv, height, width, window) for qkv, (_, width) in regions], 2))
        return self.lora(attention.proj, _join(strips, 1))


def _join(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _parts(side: int, window: int) -> list[tuple[int, int]]:
    """Cut a side into a run of whole windows and a rest, as (tokens, tokens to a window)."""
    # Past 1024 px, global blocks attend within equal parts: SAM knows no longer offsets, and time stays linear.
    size = window or math.ceil(side / math.ceil(side / NATIVE_TOKENS))
    rest = side % size
    return [part for part in ((side - rest, size), (rest, rest)) if part[0]]


def _windows(attention: Attention, qkv: Tensor, height: int, width: int, full: int) -> Tensor:
    """Attend within the `height x width` windows of `qkv (B, H, W, 3C)`, with keys padded to `full` if it is not 0."""
    batch, rows, columns, heads = len(qkv), qkv.shape[1] // height, qkv.shape[2] // width, attention.num_heads
    qkv = qkv.reshape(batch, rows, height, columns, width, 3, heads, -1)
    q, k, v = qkv.permute(5, 0, 1, 3, 6, 2, 4, 7).flatten(1, 4)
    if full > min(height, width):
        # SAM pads with zeros before the qkv layer and attends to the padding, which is therefore that layer's bias.
        bias = attention.qkv.bias.to(k.dtype).view(3, heads, 1, 1, -1).repeat(1, batch * rows * columns, 1, 1, 1)
        padding = (0, 0, 0, full - width, 0, full - height)
        outside = F.pad(k.new_zeros(height, width, 1), padding, value=1)
        k, v = (torch.addcmul(F.pad(x, padding), outside, fill) for x, fill in ((k, bias[1]), (v, bias[2])))
    out = sam_attention(q, k, v, attention.rel_pos_h, attention.rel_pos_w)
    out = out.view(batch, rows, columns, heads, height, width, -1).permute(0, 1, 4, 2, 5, 3, 6)
    return out.reshape(batch, rows * height, columns * width, -1)

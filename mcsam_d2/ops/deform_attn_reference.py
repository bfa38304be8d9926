"""Deformable attention in plain torch: the fallback, and the standard that the kernels must meet.

Shapes: N images, S pixels over all levels, M heads, D channels, Q queries, L levels, P points.
Locations and weights come in the dtype of the arithmetic, float32 or float64.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

Shapes = Sequence[tuple[int, int]]
Gradients = tuple[Tensor, Tensor, Tensor]


def forward(value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor) -> Tensor:
    """Return the attended values, (N, Q, M * D). Autograd and ONNX export can trace this."""
    batch, _, heads, channels = value.shape
    queries = locations.shape[1]
    total = weights.new_zeros(batch * heads, channels, queries)
    for maps, grid, level_weights in _levels(value, shapes, locations, weights):
        total = total + (grid_sample(maps, grid, align_corners=False) * level_weights).sum(-1)
    return total.reshape(batch, heads * channels, queries).transpose(1, 2).contiguous().to(value.dtype)


def backward(grad_output: Tensor, value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor) -> Gradients:
    """Return the gradients of value, locations and weights. Written out, since autograd is off inside an operator."""
    batch, _, heads, channels = value.shape
    grad = grad_output.to(weights.dtype).transpose(1, 2).reshape(batch * heads, channels, -1, 1)
    grad_value, grad_locations, grad_weights = [], [], []
    bilinear, zero_padding = 0, 0
    for maps, grid, level_weights in _levels(value, shapes, locations, weights):
        grad_maps, grad_grid = torch.ops.aten.grid_sampler_2d_backward(
            grad * level_weights, maps, grid, bilinear, zero_padding, False, [True, True]
        )
        grad_value.append(grad_maps.flatten(2))
        grad_locations.append(2 * grad_grid)
        grad_weights.append((grid_sample(maps, grid, align_corners=False) * grad).sum(1))

    def merge(levels: list[Tensor]) -> Tensor:  # L x (N * M, Q, ...) -> (N, Q, M, L, ...)
        return torch.unflatten(torch.stack(levels, 2), 0, (batch, heads)).transpose(1, 2).contiguous()

    merged_value = torch.unflatten(torch.cat(grad_value, 2), 0, (batch, heads)).permute(0, 3, 1, 2)
    return merged_value.contiguous().to(value.dtype), merge(grad_locations), merge(grad_weights)


def _levels(
    value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield each level's maps (N * M, D, H, W), grid (N * M, Q, P, 2) and weights (N * M, 1, Q, P)."""
    batch, _, heads, channels = value.shape
    # grid_sample turns NaN and inf into NaN. -1 is off every map, and so is all that this replaces.
    grids = 2 * torch.where((locations > -1) & (locations < 2), locations, -1.0) - 1
    pixels = torch.split(value.to(weights.dtype), [height * width for height, width in shapes], dim=1)
    for level, (height, width) in enumerate(shapes):
        yield (
            pixels[level].permute(0, 2, 3, 1).reshape(batch * heads, channels, height, width),
            grids[:, :, :, level].transpose(1, 2).flatten(0, 1),
            weights[:, :, :, level].transpose(1, 2).flatten(0, 1).unsqueeze(1),
        )

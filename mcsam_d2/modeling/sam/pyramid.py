"""From one stride-16 map to strides 4, 8, 16 and 32. The paper is silent here; this follows ViTDet."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mcsam_d2.modeling.layers import ChannelNorm, conv_norm_relu

STRIDES = {"p2": 4, "p3": 8, "p4": 16, "p5": 32}


class Pyramid(nn.Module):
    """Transposed convolutions and pooling. The pixel decoder projects each level, so no more layers follow here.

    With `detail` channels, a few convolutions on the image itself join strides 4 and 8: tokens of 16 px take long to
    learn where thin parts lie.
    """

    def __init__(self, channels: int, detail: int = 0) -> None:
        super().__init__()
        self.to_8 = nn.ConvTranspose2d(channels, channels // 2, 2, 2)
        self.to_4 = nn.Sequential(
            nn.ConvTranspose2d(channels, channels // 2, 2, 2),
            ChannelNorm(channels // 2),
            nn.GELU(),
            nn.ConvTranspose2d(channels // 2, channels // 4, 2, 2),
        )
        self.channels = [channels // 4 + detail, channels // 2 + detail, channels, channels]
        self.detail = nn.ModuleList()
        if detail:
            first = nn.Sequential(nn.Conv2d(3, detail // 2, 4, 2, 1), nn.ReLU())
            self.detail += [
                nn.Sequential(first, conv_norm_relu(detail // 2, detail, 4, 2), conv_norm_relu(detail, detail, 3)),
                conv_norm_relu(detail, detail, 4, 2),
            ]

    def forward(self, tokens: Tensor, images: Tensor) -> list[Tensor]:
        levels = [self.to_4(tokens), self.to_8(tokens), tokens, F.max_pool2d(tokens, 2, ceil_mode=True)]
        fine = images
        for index, stage in enumerate(self.detail):
            fine = stage(fine)
            levels[index] = torch.cat([levels[index], fine], 1)
        return levels

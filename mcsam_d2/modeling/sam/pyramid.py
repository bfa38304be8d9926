"""From one stride-16 map to strides 4, 8, 16 and 32. The paper is silent on this step."""

import torch.nn.functional as F
from torch import Tensor, nn

from mcsam_d2.modeling.layers import ChannelNorm, conv_norm_relu

STRIDES = {"p2": 4, "p3": 8, "p4": 16, "p5": 32}


class Pyramid(nn.Module):
    """Transposed convolutions and pooling, as in ViTDet. The pixel decoder projects each level, so that is all."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.to_8 = nn.ConvTranspose2d(channels, channels // 2, 2, 2)
        self.to_4 = nn.Sequential(
            nn.ConvTranspose2d(channels, channels // 2, 2, 2),
            ChannelNorm(channels // 2),
            nn.GELU(),
            nn.ConvTranspose2d(channels // 2, channels // 4, 2, 2),
        )
        self.channels = [channels // 4, channels // 2, channels, channels]

    def forward(self, tokens: Tensor, images: Tensor) -> list[Tensor]:
        return [self.to_4(tokens), self.to_8(tokens), tokens, F.max_pool2d(tokens, 2, ceil_mode=True)]


class DetailPyramid(nn.Module):
    """Plain resampling, with the fine levels from a few convolutions on the image itself.

    It learns sooner: all levels start out in one feature space, and thin parts need not be read from 16 px tokens.
    """

    def __init__(self, channels: int, detail: int) -> None:
        super().__init__()
        self.to_4 = nn.Sequential(
            nn.Conv2d(3, detail // 2, 4, 2, 1),
            nn.ReLU(),
            conv_norm_relu(detail // 2, detail, 4, 2),
            nn.Conv2d(detail, detail, 3, padding=1),
        )
        self.to_8 = nn.Conv2d(detail, channels, 2, 2)
        self.channels = [detail, channels, channels, channels]

    def forward(self, tokens: Tensor, images: Tensor) -> list[Tensor]:
        fine = self.to_4(images)
        middle = F.interpolate(tokens, scale_factor=2, mode="bilinear") + self.to_8(fine)
        return [fine, middle, tokens, F.avg_pool2d(tokens, 2, ceil_mode=True)]

"""The feature aggregator, which gathers the encoder's intermediate maps (Eq. 2 of the MC-SAM SEG paper)."""

from torch import Tensor, nn

from mcsam_d2.modeling.layers import conv_norm_relu


class Aggregator(nn.Module):
    """A running sum over narrow views of the taps. RSPrompter's has BatchNorm, which fails on tiny batches."""

    def __init__(self, taps: int, channels: int, width: int, outputs: int) -> None:
        super().__init__()
        self.narrow = nn.ModuleList(
            nn.Sequential(conv_norm_relu(channels, width, 1), conv_norm_relu(width, width, 3)) for _ in range(taps)
        )
        self.refine = nn.ModuleList(conv_norm_relu(width, width, 3) for _ in range(taps))
        self.fuse = nn.Sequential(
            conv_norm_relu(width, outputs, 1),
            conv_norm_relu(outputs, outputs, 3),
            nn.Conv2d(outputs, outputs, 3, padding=1),
        )

    def forward(self, taps: list[Tensor]) -> Tensor:
        total: Tensor | int = 0
        for tap, narrow, refine in zip(taps, self.narrow, self.refine, strict=True):
            total = total + narrow(tap)
            total = total + refine(total)
        return self.fuse(total)

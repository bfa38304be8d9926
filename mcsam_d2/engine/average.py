"""A moving average of the weights, which is what gets scored and saved where SOLVER.EMA_DECAY asks for one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class Average:
    """With a decay of 0, it holds nothing and does nothing."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._decay = decay
        self.live = {name: weight for name, weight in model.named_parameters() if weight.requires_grad and decay}
        self._means = {name: weight.detach().clone() for name, weight in self.live.items()}

    @torch.no_grad()
    def resume(self, live: Mapping[str, Tensor]) -> None:
        """The model was loaded with the averages, and training goes on from `live`."""
        for name, weight in self.live.items():
            weight.copy_(live[name])

    @torch.no_grad()
    def update(self, step: int) -> None:
        decay = min(self._decay, (1 + step) / (10 + step))  # So that the random start fades quickly.
        for name, mean in self._means.items():
            mean.lerp_(self.live[name], 1 - decay)

    @contextmanager
    def in_model(self) -> Iterator[dict[str, Tensor]]:
        """The model holds the averages inside the block, which gets the live weights."""
        self._swap()
        try:
            yield self._means
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for name, weight in self.live.items():
            before = weight.clone()
            weight.copy_(self._means[name])
            self._means[name] = before

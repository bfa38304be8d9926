"""Muon: momentum whose update is made orthogonal, so that a matrix learns in all its directions at one pace."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

_POLYNOMIAL = (3.4445, -4.775, 2.0315)  # Its published iteration drives every singular value towards 1.
_ROUNDS = 4
_LEAST_SIDE = 16
_UPDATE_RMS = 0.2  # About AdamW's, so that one rate serves both.


class Muon(torch.optim.AdamW):
    """Muon for weight matrices and filters, AdamW for the rest.

    torch's own takes no filters, and iterates in bf16, which many CPUs only emulate.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        held = {}
        for group in self.param_groups:
            alike = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None and weight.dim() > 1 and min(weight.shape[:2]) >= _LEAST_SIDE:
                    alike[weight.shape].append(weight)
            for weights in alike.values():
                self._update(weights, group)
                for weight in weights:
                    held[weight], weight.grad = weight.grad, None  # Hidden from AdamW.
        super().step(closure)
        for weight, gradient in held.items():
            weight.grad = gradient

    def _update(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        beta, directions = group["betas"][0], []
        for weight in weights:
            assert weight.grad is not None
            state = self.state[weight]
            if not state:
                state.update(step=torch.tensor(0.0), momentum=torch.zeros_like(weight))
            directions.append(weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - beta), beta).flatten(1))
        updates = orthogonalise(torch.stack(directions))
        rate = group["lr"] * _UPDATE_RMS * max(updates.shape[1:]) ** 0.5
        for weight, update in zip(weights, updates, strict=True):
            weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update.view(weight.shape), alpha=rate)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Keep the singular vectors of `(N, rows, columns)`, and bring the singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = _POLYNOMIAL
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    # The rounds work on the small square Gram matrix, and touch the wide one only at the end.
    gram = x @ x.mT
    product = identity = torch.eye(x.shape[1], device=x.device).expand_as(gram)
    for index in range(_ROUNDS):
        factor = torch.baddbmm(a * identity + b * gram, gram, gram, alpha=c)
        product = factor @ product if index else factor
        if index + 1 < _ROUNDS:
            gram = factor @ gram @ factor
    return product @ x

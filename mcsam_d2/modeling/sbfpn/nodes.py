"""The two things that a node of the pyramid does: sum its links, and attend to the sum."""

from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor, nn

from mcsam_d2.modeling.sbfpn.attention import build_attention
from mcsam_d2.modeling.sbfpn.gates import Gates, Gating

_FIRST_LINK_LOGIT = 2.0  # Links start nearly open, and experts half open.


class Links(nn.Module):
    """Adds further links to a node's main input. With `gating`, each has a gate."""

    def __init__(self, node: str, links: Mapping[str, nn.Module], channels: int, gating: Gating | None) -> None:
        super().__init__()
        names = gating.kept(node, list(links)) if gating else list(links)
        self.links = nn.ModuleDict({name: links[name] for name in names})
        self.gates = Gates(node, names, channels, gating, _FIRST_LINK_LOGIT, False) if gating and names else None

    def forward(self, x: Tensor, sources: Mapping[str, Tensor]) -> Tensor:
        branches = {name: (link, sources[name]) for name, link in self.links.items()}
        if self.gates:
            return self.gates(x, branches)
        return sum((link(source) for link, source in branches.values()), x)


class Experts(nn.Module):
    """The mixture-of-experts attention layer: `x + sum(gate * (expert(x) - x))`.

    Eq. 3 sums whole outputs. With `x` as a path of its own, to skip an expert with a low gate changes little.
    """

    def __init__(self, node: str, spellings: Sequence[str], channels: int, key_pooling: int, gating: Gating) -> None:
        super().__init__()
        names = gating.kept(node, spellings)
        self.experts = nn.ModuleDict({name: build_attention(name, channels, key_pooling) for name in names})
        self.gates = Gates(node, names, channels, gating, 0.0, keep_best=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.gates(x, {name: (partial(_change, expert), x) for name, expert in self.experts.items()})


def _change(expert: nn.Module, x: Tensor) -> Tensor:
    return expert(x) - x

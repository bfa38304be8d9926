import pytest
import torch

from mcsam_d2.engine.muon import Muon, orthogonalise


@pytest.mark.parametrize("shape", [(20, 90), (90, 20)])
def test_orthogonalising_keeps_the_directions_and_evens_out_their_sizes(shape):
    torch.manual_seed(0)
    u, _, vh = torch.linalg.svd(torch.randn(3, *shape), full_matrices=False)
    core = u.mT @ orthogonalise(u * torch.logspace(0, -1.5, 20) @ vh) @ vh.mT
    sizes = core.diagonal(dim1=1, dim2=2)
    assert 0.65 < sizes.min() < sizes.max() < 1.25
    torch.testing.assert_close(core, sizes.diag_embed(), atol=5e-3, rtol=0)


def test_filters_follow_the_orthogonalised_gradient_and_biases_adamw():
    torch.manual_seed(0)
    ours, plain = (torch.nn.Conv2d(16, 24, 3) for _ in range(2))
    plain.load_state_dict(ours.state_dict())
    start, x = ours.weight.detach().clone(), torch.randn(4, 16, 9, 9)
    for conv, kind in ((ours, Muon), (plain, torch.optim.AdamW)):
        conv(x).square().mean().backward()
        kind(conv.parameters(), lr=0.01, weight_decay=0).step()
    torch.testing.assert_close(ours.bias, plain.bias)
    moved, direction = (start - ours.weight).flatten(), orthogonalise(plain.weight.grad.flatten(1)[None]).flatten()
    assert torch.cosine_similarity(moved, direction, 0) > 0.999

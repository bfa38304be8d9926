"""SBFPN's attention and gates, against the paper's equations written out in numpy."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from torch.utils.flop_counter import FlopCounterMode

from helpers import shake
from mcsam_d2.errors import InputError
from mcsam_d2.modeling.sbfpn.attention import SPELLINGS, build_attention
from mcsam_d2.modeling.sbfpn.gates import Gating, take_gate_use
from mcsam_d2.modeling.sbfpn.nodes import Experts, Links


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(3, 8, 5, 6)


def linear(layer, columns):
    bias = 0 if layer.bias is None else layer.bias.detach().numpy()[:, None]
    return layer.weight.detach().numpy() @ columns + bias


def branch(name, unit, f, keys=None):
    """`f` is one image's (channels, positions)."""
    if name == "CA":
        return linear(unit.mix, f.mean(1, keepdims=True)) + linear(unit.mix, f.max(1, keepdims=True))
    if name == "SA":
        return linear(unit.mix, f)
    keys = f if keys is None else keys
    weights = softmax(linear(unit.query, f).T @ linear(unit.key, keys) / np.sqrt(len(f) // 2), axis=1)
    return linear(unit.output, linear(unit.value, keys) @ weights.T)


def by_the_paper(spelling, module, f):
    names = spelling.strip("[]").split("-")
    if spelling.startswith("["):
        return f + f * expit(sum(branch(name, unit, f) for name, unit in zip(names, module.units, strict=True)))
    for name, unit in zip(names, module, strict=True):
        f = f + (branch(name, unit, f) if name == "NA" else f * expit(branch(name, unit, f)))
    return f


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_module_follows_its_equations(spelling, x):
    module = shake(build_attention(spelling, 8), 0.4)
    expected = [by_the_paper(spelling, module, f) for f in x.flatten(2).numpy()]
    np.testing.assert_allclose(module(x).detach().flatten(2), expected, rtol=1e-4, atol=1e-4)


def test_there_are_17_and_a_bad_spelling_lists_them():
    assert len(set(SPELLINGS)) == 17
    with pytest.raises(InputError) as caught:
        build_attention("CA+SA", 8)
    assert all(spelling in str(caught.value) for spelling in SPELLINGS)


def test_pooled_keys_are_the_maxima_of_their_squares(x):
    module, f = shake(build_attention("NA", 8, key_pooling=4), 0.4), x[0].numpy()
    keys = np.stack([f[:, y : y + 4, u : u + 4].max((1, 2)) for y in (0, 4) for u in (0, 4)], 1)
    expected = f.reshape(8, -1) + branch("NA", module[0], f.reshape(8, -1), keys)
    np.testing.assert_allclose(module(x)[0].detach().flatten(1), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss has other units elsewhere")
def test_non_local_attention_trains_on_p2_of_800_px_without_its_matrix():
    script = """
import resource, torch
from mcsam_d2.modeling.sbfpn.attention import build_attention
module, x = build_attention("NA", 8), torch.randn(1, 8, 200, 200, requires_grad=True)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
module(x).square().sum().backward()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 500_000  # The matrix has 6,400,000 kB.


def experts(threshold=0.1, names=("CA-SA", "NA", "[CA-SA]")):
    torch.manual_seed(1)
    return shake(Experts("node", names, 8, 1, Gating(threshold)), 0.8)


@pytest.mark.parametrize(("training", "threshold"), [(True, 0.5), (False, 0.5), (False, 1.0)])
def test_experts_are_summed_by_their_gates(training, threshold, x):
    layer = experts(threshold).train(training)
    found, opened = layer(x).detach().flatten(2), []
    for image, f in zip(found, x.flatten(2).numpy(), strict=True):
        gates = expit(linear(layer.gates.router, f.mean(1, keepdims=True)))[:, 0]
        opened.append((gates >= threshold) | (gates == gates.max()))
        changes = [by_the_paper(name, expert, f) - f for name, expert in layer.experts.items()]
        expected = f + np.tensordot(gates * (opened[-1] | training), changes, 1)
        np.testing.assert_allclose(image, expected, rtol=1e-3, atol=1e-3)
    assert not np.all(opened)
    use = take_gate_use(layer)
    assert [figures.open_share for figures in use.values()] == pytest.approx(np.mean(opened, 0))
    assert list(use) == ["node/CA-SA", "node/NA", "node/[CA-SA]"]
    assert not take_gate_use(layer)


def flops(module, *inputs):
    with FlopCounterMode(display=False) as counter:
        module(*inputs)
    return counter.get_total_flops()


def test_a_skipped_expert_costs_nothing(x):
    layer = Experts("node", ("SA", "NA"), 8, 1, Gating()).eval()
    both = flops(layer, x)
    layer.gates.router.bias.data[1] = -5
    assert flops(layer, x) == both - flops(layer.experts["NA"], x) < both


def test_a_link_runs_only_for_the_images_that_open_it(x):
    conv, seen = torch.nn.Conv2d(8, 8, 1), []
    conv.register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    node = Links("node", {"skip": conv}, 8, Gating()).eval()
    node.gates.router.weight.data[0, 0] = 1
    x[1, 0] -= 50
    out = node(x, {"skip": 2 * x})
    assert seen == [2]
    assert torch.equal(out[1], x[1])
    torch.testing.assert_close(out[2], x[2] + (x[2, 0].mean() + 2).sigmoid() * conv(2 * x[2]))

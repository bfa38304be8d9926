"""The other rows of the MC-SAM SEG paper's Tables III and IV."""

from copy import deepcopy

import pytest
import torch
from detectron2.modeling import build_model
from safetensors.torch import save_file
from transformers import ViTConfig, ViTForImageClassification

from helpers import random_sam, shake, small_config, training_item
from mcsam_d2.errors import InputError
from mcsam_d2.inference.model_file import own_tensors
from mcsam_d2.modeling.sam.encoder import ADAPTERS, SamMonaEncoder
from mcsam_d2.modeling.sam.imagenet import ImageNetEncoder
from mcsam_d2.modeling.sam.weights import load_encoder, stock_encoder


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    """transformers' model, and its folder."""
    torch.manual_seed(0)
    config = ViTConfig(hidden_size=32, num_hidden_layers=4, num_attention_heads=2, intermediate_size=128)
    model, folder = shake(ViTForImageClassification(config)).eval(), tmp_path_factory.mktemp("vit")
    model.save_pretrained(folder)
    return model, folder


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_each_starts_as_sam(adapter):
    image = torch.randn(1, 3, 64, 96)
    found, expected = (SamMonaEncoder(random_sam(), adapter=kind)(image)[0] for kind in (adapter, "none"))
    torch.testing.assert_close(found, expected)


def test_lora_equals_sam_with_its_products_added_to_the_weights():
    encoder = shake(SamMonaEncoder(random_sam(), adapter="lora", lora_rank=4, lora_alpha=12), 0.05)
    merged = deepcopy(encoder)
    for layer, place in merged.lora.places.items():
        down, up = (part.weight.data.flatten(1) for part in merged.lora.branches[place])
        layer.weight.data += 3 * (up @ down).view_as(layer.weight)
    image = torch.randn(1, 3, 1024, 1024)
    with torch.no_grad():
        torch.testing.assert_close(encoder(image)[0], merged.sam(image), rtol=1e-3, atol=1e-3)
    assert len(merged.lora.places) == 1 + 4 * 4 + 2


def test_the_adapter_is_a_residual_bottleneck():
    adapter = shake(SamMonaEncoder(random_sam(), adapter="adapter", mona_width=4)).adapters[0]
    x = torch.randn(32)
    inner = adapter.down.weight @ x + adapter.down.bias
    torch.testing.assert_close(
        adapter(x), x + adapter.up.weight @ (inner * torch.special.ndtr(inner)) + adapter.up.bias
    )


@pytest.mark.parametrize(("adapter", "count"), [("none", 0), ("adapter", 2_379_264), ("lora", 2_441_216)])
def test_trained_parameters_of_vit_b(adapter, count):
    with torch.device("meta"):
        encoder = SamMonaEncoder(stock_encoder("vit_b"), adapter=adapter)
    assert sum(p.numel() for p in encoder.parameters() if p.requires_grad) == count


@pytest.mark.parametrize("size_hw", [(224, 224), (96, 160)])
def test_the_imagenet_vit_equals_transformers(size_hw, vit):
    image = torch.randn(2, 3, *size_hw)
    hidden = vit[0](image, output_hidden_states=True, interpolate_pos_encoding=True).hidden_states
    last, taps = ImageNetEncoder(load_encoder("imagenet_test", str(vit[1])))(image, (1,))
    for found, expected in ((last, hidden[4]), (taps[0], hidden[2])):
        torch.testing.assert_close(found.flatten(2).mT, expected[:, 1:], rtol=1e-3, atol=1e-3)


def test_other_weights_are_refused_as_an_imagenet_vit(sam_file, tmp_path):
    save_file({"encoder.layer.0.attention.attention.query.weight": torch.ones(2, 2)}, tmp_path / "model.safetensors")
    for file in (sam_file, tmp_path):
        with pytest.raises(InputError, match="does not hold"):
            load_encoder("imagenet_test", str(file))


@pytest.mark.parametrize("variant", ["test", "imagenet_test"])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_all_that_trains_gets_a_gradient_and_is_stored(variant, adapter, sam_file, vit):
    options = {"MODEL__SAM__VARIANT": variant, "MODEL__SAM__ADAPTER": adapter, "MODEL__ACTIVATION_CHECKPOINTING": True}
    cfg = small_config("learned", sam_file if variant == "test" else vit[1], MODEL__CLASS_NAMES="ship", **options)
    model = shake(build_model(cfg), 0.01)
    sum(model([training_item([(10, 10, 50, 60)])]).values()).backward()
    moved = {name for name, p in model.named_parameters() if p.grad is not None and p.grad.any()}
    assert moved == own_tensors(model).keys() - {"trained_scale"}
    assert any(name.startswith("backbone.encoder") for name in moved) == (adapter != "none")

"""The pyramid, mostly in a stock Detectron2 project."""

from itertools import cycle

import pytest
import torch
import torch.nn.functional as F
import torchvision
from detectron2 import model_zoo
from detectron2.modeling import build_backbone, build_model
from detectron2.structures import BitMasks
from detectron2.utils.events import EventStorage
from safetensors.torch import save_file

from helpers import shake, small_config, training_item
from mcsam_d2 import InputError, add_mcsam_config

MASK_RCNN = "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml"
NARROW = "RESNETS.STEM_OUT_CHANNELS 8 RESNETS.RES2_OUT_CHANNELS 8 RESNETS.WIDTH_PER_GROUP 4 FPN.OUT_CHANNELS 32"
SBFPN = "BACKBONE.NAME build_sbfpn_backbone"
OFF = "SBFPN.LAYERS 1 SBFPN.BOTTOM_UP False SBFPN.SKIPS False SBFPN.ATTENTION none"


def stock_config(settings, file=MASK_RCNN):
    cfg = model_zoo.get_config(file)
    add_mcsam_config(cfg)
    words = f"DEVICE cpu {NARROW} {settings}".split()
    cfg.merge_from_list([f"MODEL.{word}" if index % 2 == 0 else word for index, word in enumerate(words)])
    torch.manual_seed(0)
    return cfg


@pytest.mark.parametrize(
    ("file", "settings"),
    [(MASK_RCNN, ""), (MASK_RCNN, "FPN.NORM GN FPN.FUSE_TYPE avg"), ("COCO-Detection/retinanet_R_50_FPN_1x.yaml", "")],
)
def test_with_its_additions_off_it_is_detectron2s_fpn(file, settings):
    theirs = shake(build_backbone(stock_config(settings, file)), 0.01)
    for name, buffer in theirs.named_buffers():  # The frozen norms, which we fold into the filters.
        buffer.uniform_(*((-0.2, 0.2) if name.endswith(("bias", "mean")) else (0.6, 1)))
    ours = build_backbone(stock_config(f"{settings} {SBFPN} {OFF}", file))
    ours.load_state_dict(theirs.state_dict())
    images = torch.randn(2, 3, 64, 96)
    assert (ours.output_shape(), ours.size_divisibility) == (theirs.output_shape(), theirs.size_divisibility)
    torch.testing.assert_close(ours(images), theirs(images), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("placement", ["bottom-up", "top-down", "both"])
def test_two_layers_follow_the_papers_equations(placement):
    neck = shake(build_backbone(stock_config(f"{SBFPN} SBFPN.ATTENTION SA SBFPN.PLACEMENT {placement}")), 0.03)
    maps = [torch.randn(2, 8 << i, 16 >> i, 24 >> i) for i in range(4)]
    weights = neck.state_dict()

    def conv(name, x, stride=1):
        return F.conv2d(
            x, weights[f"{name}.weight"], weights[f"{name}.bias"], stride, weights[f"{name}.weight"].shape[3] // 2
        )

    def attend(name, x):
        logits = F.conv2d(x, weights[f"{name}.0.mix.weight"][..., None, None], weights[f"{name}.0.mix.bias"])
        return x + x * logits.sigmoid()

    c = dict(enumerate(maps, 2))
    for at in ("", "stacked.0."):
        sums, n = {5: conv(f"{at}fpn_lateral5", c[5])}, {}
        for i in (4, 3, 2):
            x = conv(f"{at}fpn_lateral{i}", c[i]) + sums[i + 1].repeat_interleave(2, 2).repeat_interleave(2, 3)
            sums[i] = x if placement == "bottom-up" else attend(f"{at}p_attention{i}", x)
        for i in (2, 3, 4, 5):
            x = conv(f"{at}fpn_output{i}", sums[i]) + (c[i] if at else conv(f"n_sum{i}.links.skip", c[i]))
            x = conv(f"{at}n_output{i}", x + (conv(f"{at}n_sum{i}.links.down", n[i - 1], 2) if i > 2 else 0))
            n[i] = x if placement == "top-down" else attend(f"{at}n_attention{i}", x)
        c = n
    torch.testing.assert_close(neck.pyramid(maps), [*c.values(), c[5][..., ::2, ::2]], rtol=1e-3, atol=1e-3)


def test_it_starts_close_to_the_fpn_whose_weights_it_is_given():
    fpn, ours = build_backbone(stock_config("")), build_backbone(stock_config(SBFPN))
    assert not ours.load_state_dict(fpn.state_dict(), strict=False).unexpected_keys
    images = torch.randn(1, 3, 128, 128)
    for found, expected in zip(ours(images).values(), fpn(images).values(), strict=True):
        assert F.cosine_similarity(found.flatten(), expected.flatten(), 0) > 0.9
        assert found.norm() < 2.5 * expected.norm()


def test_a_stock_mask_rcnn_trains_and_predicts_with_only_the_backbones_name_changed():
    model, item = build_model(stock_config(f"{SBFPN} RESNETS.NORM BN")), training_item([(10, 20, 60, 70)])
    item["instances"].gt_masks = BitMasks(item["instances"].gt_masks.dense(96, 96))
    with EventStorage():
        sum(model([item]).values()).backward()
    assert model.backbone.stacked[0].n_output2.weight.grad.abs().sum() > 0
    assert model.eval()([item])[0]["instances"].pred_masks.shape[1:] == (96, 96)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("SBFPN.ATTENTION CASA", r"CA-SA, .*\[CA-NA-SA\]"),
        ("SBFPN.EXPERTS ('CA','XA')", "EXPERTS has 'XA'"),
        ("SBFPN.BOTTOM_UP False", "Set SKIPS to False"),
        ("SBFPN.PLACEMENT up", "'top-down' or 'bottom-up' or 'both'"),
        ("SBFPN.BODY build_sbfpn_backbone", "'build_sam_backbone'"),
        ("FPN.IN_FEATURES ['res2','res4']", "neighbouring ones"),
        ("FPN.IN_FEATURES ['p2']", "gives res2, res3"),
        ("RESNETS.ACTIVATION gelu", "'relu' or 'swish'"),
        ("WEIGHTS '' RESNETS.WEIGHTS timm/resnet50.a1_in1k", "INPUT.FORMAT RGB"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        build_backbone(stock_config(f"{SBFPN} {settings}"))


def resnet_config(file, **changes):
    sizes = {"STEM_OUT_CHANNELS": 64, "RES2_OUT_CHANNELS": 256, "WIDTH_PER_GROUP": 64, "WEIGHTS": file} | changes
    options = {f"MODEL__RESNETS__{key}": value for key, value in sizes.items()}
    return small_config("rcnn", "", MODEL__BACKBONE__NAME="build_pretrained_resnet_backbone", **options)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("resnet101", {"DEPTH": 101, "NORM": "FrozenBN"}),
        ("resnext101_32x8d", {"DEPTH": 101, "NUM_GROUPS": 32, "WIDTH_PER_GROUP": 8, "ACTIVATION": "swish"}),
        ("resnet18", {"DEPTH": 18, "RES2_OUT_CHANNELS": 64, "NORM": "SyncBN"}),
    ],
)
def test_a_resnet_gives_torchvisions_maps(name, changes, tmp_path):
    torch.manual_seed(0)
    theirs, images = torchvision.models.get_model(name), torch.randn(2, 3, 64, 64)
    for module in theirs.modules():
        if hasattr(module, "relu") and "ACTIVATION" in changes:
            turns = cycle([F.silu] if module is theirs else [F.silu, F.silu, F.relu])
            module.relu.forward = lambda x, turns=turns: next(turns)(x)
    with torch.no_grad():
        theirs(images)  # Moves the norms' statistics.
        save_file(theirs.eval().state_dict(), tmp_path / "model.safetensors")
        ours = build_backbone(resnet_config(tmp_path, **changes)).eval()
        expected = torch.nn.Sequential(*list(theirs.children())[:-2])(images)
        assert (ours(images)["res5"] - expected).norm() < 1e-4 * expected.norm()


def test_weights_of_another_resnet_are_refused(tmp_path):
    torch.save(torchvision.models.resnet18().state_dict(), tmp_path / "r18.pth")
    with pytest.raises(InputError, match=r"r18\.pth does not hold this ResNet.*missing: res2\.0\.shortcut"):
        build_backbone(resnet_config(tmp_path / "r18.pth"))
    with pytest.raises(InputError, match=r"absent\.pth does not exist"):
        build_backbone(resnet_config("weights/absent.pth"))

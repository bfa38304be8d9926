"""Load the ImageNet weights of torchvision's and timm's ResNets and ResNeXts into Detectron2's, strictly."""

import re
from pathlib import Path

from torch import nn

from mcsam_d2.errors import InputError
from mcsam_d2.modeling.pretrained import cached, download, mismatch, read_tensors, renamed, weights_file

_KEY = "MODEL.RESNETS.WEIGHTS"
_RENAMES = {
    r"^(conv|bn)1": r"stem.\g<0>",
    **{f"^layer{stage}": f"res{stage + 1}" for stage in range(1, 5)},
    r"bn(\d)": r"conv\1.norm",
    r"downsample\.0": "shortcut",
    r"downsample\.1": "shortcut.norm",
}
_UNUSED = re.compile(r"^fc\.|num_batches_tracked$")


def needs_consent(source: str) -> bool:
    """Whether it would be downloaded, and from others than timm, whose weights our configs name."""
    return _is_on_hub(source) and not source.startswith("timm/") and cached(source) is None


def _is_on_hub(source: str) -> bool:
    named = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not source.endswith((".pth", ".pt", ".safetensors", ".pkl"))
    return bool(named) and not Path(source).exists()


def load_resnet(resnet: nn.Module, source: str) -> None:
    """`source` is a file, a folder with `model.safetensors`, or a name on the hub."""
    file = download(source, _KEY) if _is_on_hub(source) else weights_file(source)
    wanted = {key: tensor for key, tensor in resnet.state_dict().items() if not _UNUSED.search(key)}
    state = {renamed(key, _RENAMES): tensor for key, tensor in read_tensors(file).items() if not _UNUSED.search(key)}
    # A body that ends early has no use for the later stages.
    absent = tuple(f"res{stage}." for stage in range(2, 6) if not hasattr(resnet, f"res{stage}"))
    state = {key: tensor for key, tensor in state.items() if not key.startswith(absent)}
    if problem := mismatch(wanted, state):
        raise InputError(
            f"{source} does not hold this ResNet in torchvision's or timm's layout ({problem}). "
            f"Check {_KEY}, and DEPTH, NUM_GROUPS and WIDTH_PER_GROUP beside it."
        )
    resnet.load_state_dict(resnet.state_dict() | state)

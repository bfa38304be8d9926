"""Build a stock `segment_anything` image encoder and load its weights strictly."""

import hashlib
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import huggingface_hub
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from segment_anything.modeling import ImageEncoderViT
from torch import Tensor, nn

from mcsam_d2.errors import InputError, some


@dataclass(frozen=True)
class Variant:
    width: int
    depth: int
    heads: int
    global_every: int  # The other blocks attend within windows.
    hub_id: str


VARIANTS = {
    "vit_b": Variant(768, 12, 12, 3, "facebook/sam-vit-base"),
    "vit_l": Variant(1024, 24, 16, 6, "facebook/sam-vit-large"),
    "vit_h": Variant(1280, 32, 16, 8, "facebook/sam-vit-huge"),
    "test": Variant(32, 4, 2, 2, ""),  # For quick checks; its weights must come from a file.
}

# From the hub's key names to segment_anything's.
_RENAMES = {
    r"^layers\.": "blocks.",
    r"^neck\.conv1": "neck.0",
    r"^neck\.layer_norm1": "neck.1",
    r"^neck\.conv2": "neck.2",
    r"^neck\.layer_norm2": "neck.3",
    r"layer_norm": "norm",
    r"projection": "proj",
}


def stock_encoder(variant: str) -> ImageEncoderViT:
    """An encoder with random weights, built for 1024 px as SAM's own builders do."""
    size = VARIANTS[variant]
    return ImageEncoderViT(
        embed_dim=size.width,
        depth=size.depth,
        num_heads=size.heads,
        norm_layer=partial(nn.LayerNorm, eps=1e-6),
        use_rel_pos=True,
        window_size=14,
        global_attn_indexes=range(size.global_every - 1, size.depth, size.global_every),
    )


def load_encoder(variant: str, path: str = "") -> ImageEncoderViT:
    """Load from an original `.pth`, from the hub's `.safetensors` or its folder, or, with no path, from the hub."""
    file = Path(path).expanduser() if path else _download(VARIANTS[variant].hub_id)
    if file.is_dir():
        file /= "model.safetensors"
    with torch.device("meta"):  # Random initialisation would take seconds, only to be overwritten.
        encoder = stock_encoder(variant)
    state = _encoder_state(read_tensors(file))
    if problem := mismatch(encoder.state_dict(), state):
        raise InputError(
            f"{file} does not hold SAM's {variant} image encoder ({problem}). "
            "Check MODEL.SAM.WEIGHTS and MODEL.SAM.VARIANT."
        )
    encoder.load_state_dict(state, assign=True)
    return encoder


def fingerprint(encoder: nn.Module) -> str:
    """A digest of the weights, the same whichever file format they came from."""
    digest = hashlib.sha256()
    for _, tensor in sorted(encoder.state_dict().items()):
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()[:16]


def mismatch(expected: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> str:
    """Describe how `found` differs from `expected` in keys and shapes; empty if it does not."""
    problems = {
        "missing": [key for key in expected if key not in found],
        "unexpected": [key for key in found if key not in expected],
        "wrong shape": [key for key in expected if key in found and found[key].shape != expected[key].shape],
    }
    return "; ".join(f"{kind}: {some(keys, 3)}" for kind, keys in problems.items() if keys)


def read_tensors(file: Path) -> dict:
    """Read a safetensors or torch file without running any code from it."""
    if not file.is_file():
        raise InputError(f"The weights file {file} does not exist. Check the path.")
    try:
        content = load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
    except (OSError, EOFError, RuntimeError, LookupError, ValueError, pickle.UnpicklingError, SafetensorError):
        content = None
    if not isinstance(content, dict):
        raise InputError(f"{file} is damaged, or is not a .safetensors or .pth file of weights. Copy it again.")
    return content


def _download(hub_id: str) -> Path:
    # A cached copy needs no request, so that a machine without a network starts at once.
    try:
        cached = huggingface_hub.try_to_load_from_cache(hub_id, "model.safetensors")
        return Path(cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(hub_id, "model.safetensors"))
    except Exception as error:  # The hub's client lets its HTTP library's own errors through.
        raise InputError(
            f"Cannot download {hub_id!r} from huggingface.co ({type(error).__name__}). Set MODEL.SAM.WEIGHTS to a copy "
            "of its model.safetensors, or to SAM's original .pth file."
        ) from error


def _encoder_state(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    state = {}
    for key, tensor in tensors.items():
        owner, _, name = str(key).partition(".")
        if owner in ("vision_encoder", "image_encoder"):
            for pattern, replacement in _RENAMES.items():
                name = re.sub(pattern, replacement, name)
            state[name] = tensor.float()
    return state

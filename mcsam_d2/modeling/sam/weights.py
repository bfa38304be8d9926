"""Build a stock `segment_anything` image encoder and load its weights strictly."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
from segment_anything.modeling import ImageEncoderViT
from torch import Tensor, nn

from mcsam_d2.errors import InputError
from mcsam_d2.modeling.pretrained import download, mismatch, read_tensors, renamed, weights_file
from mcsam_d2.modeling.sam import imagenet


@dataclass(frozen=True)
class Variant:
    width: int
    depth: int
    heads: int
    global_every: int  # The other blocks attend within windows. 0: an ImageNet ViT, and not SAM.
    hub_id: str


VARIANTS = {
    "vit_b": Variant(768, 12, 12, 3, "facebook/sam-vit-base"),
    "vit_l": Variant(1024, 24, 16, 6, "facebook/sam-vit-large"),
    "vit_h": Variant(1280, 32, 16, 8, "facebook/sam-vit-huge"),
    "imagenet_vit_b": Variant(768, 12, 12, 0, "google/vit-base-patch16-224"),
    # For quick checks; their weights must come from a file.
    "test": Variant(32, 4, 2, 2, ""),
    "imagenet_test": Variant(32, 4, 2, 0, ""),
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
    if not size.global_every:
        return imagenet.stock_vit(size.width, size.depth, size.heads)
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
    file = weights_file(path) if path else download(VARIANTS[variant].hub_id, "MODEL.SAM.WEIGHTS")
    with torch.device("meta"):  # Random initialisation would take seconds, only to be overwritten.
        encoder = stock_encoder(variant)
    state = (_encoder_state if VARIANTS[variant].global_every else imagenet.vit_state)(read_tensors(file))
    if problem := mismatch(encoder.state_dict(), state):
        raise InputError(
            f"{file} does not hold the {variant} image encoder ({problem}). "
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


def _encoder_state(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    state = {}
    for key, tensor in tensors.items():
        owner, _, name = str(key).partition(".")
        if owner in ("vision_encoder", "image_encoder"):
            state[renamed(name, _RENAMES)] = tensor.float()
    return state

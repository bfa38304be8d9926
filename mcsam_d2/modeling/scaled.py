"""What our meta-architectures share: the size at which they see an image, their precision and their classes."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from torch import Tensor, nn

from mcsam_d2.imagery.sizing import Sizing, resize


class Scaled(nn.Module):
    """In prediction, a model resizes each image to the size that it was trained at, and its results are on the CPU.

    An input with a true `boxed_masks` gets `BoxedMasks`, whose memory does not grow with the image.
    One with `working_hw` is resized to that.
    """

    pixel_mean: Tensor
    pixel_std: Tensor
    trained_scale: Tensor

    def set_up(self, sizing: Sizing, threshold: float, bf16: bool) -> None:
        self.sizing, self.threshold, self.bf16 = sizing, threshold, bf16
        # Stored with the weights, for loaders such as DefaultPredictor whose config leaves the scale to the data.
        self.register_buffer("trained_scale", torch.tensor(sizing.scale or 1.0, dtype=torch.float64))

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def working_image(self, item: dict) -> Tensor:
        if self.training:
            return item["image"]
        sizing = Sizing(self.sizing.square_px, self.sizing.scale or self.trained_scale.item())
        size_hw = item.get("working_hw") or sizing.working_hw(*original_hw(item))
        pixels = resize(item["image"].permute(1, 2, 0).float().cpu().numpy(), size_hw)
        return torch.from_numpy(pixels).permute(2, 0, 1)

    def batch(self, images: list[Tensor], least_px: int = 0) -> Tensor:
        """Normalised, and padded to sides that are multiples of 32."""
        height, width = (max(least_px, *(image.shape[axis] for image in images)) for axis in (1, 2))
        height, width = height + -height % 32, width + -width % 32
        normalised = ((image.to(self.device, non_blocking=True) - self.pixel_mean) / self.pixel_std for image in images)
        return torch.stack([F.pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for x in normalised])


def original_hw(item: dict) -> tuple[int, int]:
    return item.get("height", item["image"].shape[1]), item.get("width", item["image"].shape[2])


def class_names(cfg: CfgNode) -> Sequence[str]:
    if cfg.MODEL.CLASS_NAMES:
        return cfg.MODEL.CLASS_NAMES
    DatasetCatalog.get(cfg.DATASETS.TRAIN[0])  # COCO sets fill in their metadata when they load.
    return MetadataCatalog.get(cfg.DATASETS.TRAIN[0]).thing_classes

"""Train Detectron2's own Mask R-CNN R50-FPN from ImageNet weights for some minutes, and score it as we score ours.

Its COCO recipe would take a few hundred steps in an hour on a CPU, so it gets what suits one: images at the scale
that `mcsam train` picks, bf16, fewer sampled regions, AdamW, and our schedule.
"""

import argparse
import logging

import torch
from detectron2 import model_zoo
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, DatasetMapper, build_detection_train_loader
from detectron2.data import transforms as T
from detectron2.modeling import build_model
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import EventStorage
from detectron2.utils.file_io import PathManager
from torch import Tensor, nn

from mcsam_d2 import add_mcsam_config
from mcsam_d2.cli.common import command
from mcsam_d2.data.catalog import load_dataset
from mcsam_d2.data.loader import scale_for
from mcsam_d2.engine.schedule import Schedule
from mcsam_d2.evaluation.evaluator import score_model
from mcsam_d2.evaluation.summary import summary
from mcsam_d2.modeling.precision import uses_bf16
from mcsam_d2.modeling.resnet.weights import load_resnet

logger = logging.getLogger("mcsam_d2.benchmark")

_SETTINGS = {
    # What torchvision's weights expect.
    "MODEL.PIXEL_MEAN": [123.675, 116.28, 103.53],
    "MODEL.PIXEL_STD": [58.395, 57.12, 57.375],
    "MODEL.RESNETS.STRIDE_IN_1X1": False,
    "MODEL.ANCHOR_GENERATOR.SIZES": [[16], [32], [64], [128], [256]],
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 500,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 500,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 64,
    "SOLVER.IMS_PER_BATCH": 1,
    "SOLVER.BASE_LR": 1e-4,
    "SOLVER.WARMUP_FRACTION": 0.04,
}


class Scaled(nn.Module):
    """Resizes what it predicts on, and runs the layers that hold nearly all the arithmetic in bf16."""

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()
        self.scale, self.model = cfg.INPUT.SCALE, build_model(cfg)
        load_resnet(self.model.backbone.bottom_up, "timm/resnet50.tv_in1k")
        heads = self.model.roi_heads
        parts = [(self.model.backbone, "forward"), (self.model.proposal_generator.rpn_head, "forward")]
        for part, method in [*parts, (heads.box_head, "forward"), (heads.mask_head, "layers")]:
            part.to(memory_format=torch.channels_last)
            if uses_bf16("auto", cfg.MODEL.DEVICE):
                setattr(part, method, _in_bf16(getattr(part, method), cfg.MODEL.DEVICE))

    def forward(self, items: list[dict]) -> list[dict]:
        resized = (
            nn.functional.interpolate(x["image"][None].float(), None, self.scale, "bilinear", antialias=True)
            for x in items
        )
        return self.model([x | {"image": image[0]} for x, image in zip(items, resized, strict=True)])


def _in_bf16(function, device: str):
    def run(*inputs):
        with torch.autocast(device, torch.bfloat16):
            return torch.utils._pytree.tree_map_only(Tensor, Tensor.float, function(*inputs))

    return run


class Rescale(T.Augmentation):
    def __init__(self, scale: float) -> None:
        self.scale = scale

    def get_transform(self, image) -> T.Transform:
        factor = self.scale * 1.2 ** self._rand_range(-1, 1)
        return T.ResizeTransform(*image.shape[:2], *(round(side * factor) for side in image.shape[:2]))


def train(model: nn.Module, cfg: CfgNode, name: str) -> None:
    augmentations = [Rescale(cfg.INPUT.SCALE), T.RandomFlip(), T.RandomFlip(horizontal=False, vertical=True)]
    mapper = DatasetMapper(True, augmentations=augmentations, image_format="RGB", use_instance_mask=True)
    loader = iter(
        build_detection_train_loader(DatasetCatalog.get(name), mapper=mapper, total_batch_size=cfg.SOLVER.IMS_PER_BATCH)
    )
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], weight_decay=0.05, fused=True)
    with EventStorage() as storage:
        schedule = Schedule(cfg)
        while not schedule.finished:
            optimizer.param_groups[0]["lr"] = schedule.rate()
            optimizer.zero_grad()
            loss = sum(model(next(loader)).values())
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 5)
            optimizer.step()
            schedule.advance()
            storage.put_scalar("loss", loss.item())
            if schedule.step % 20 == 0 or schedule.finished:
                mean = storage.history("loss").avg(20)
                logger.info("Step %d, minute %.2f: loss %.3f", schedule.step, schedule.seconds / 60, mean)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=["nwpu", "ssdd"])
    parser.add_argument("--minutes", type=float, default=60)
    args = parser.parse_args()
    PathManager.set_logging(False)  # Or its telemetry hook prints a traceback.
    cfg = model_zoo.get_config("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml")
    add_mcsam_config(cfg)
    data = load_dataset(f"{args.data}_train")
    cfg.MODEL.CLASS_NAMES, cfg.MODEL.ROI_HEADS.NUM_CLASSES = data.class_names, len(data.class_names)
    cfg.INPUT.SCALE, cfg.SOLVER.MINUTES = scale_for(data.records, cfg.INPUT.OBJECT_SIZE), args.minutes
    cfg.merge_from_list([item for pair in _SETTINGS.items() for item in pair])
    seed_all_rng(0)
    model = Scaled(cfg)
    train(model.model, cfg, data.name)
    print(summary(score_model(model, load_dataset(f"{args.data}_val"), cfg, None)))


if __name__ == "__main__":
    with command():
        main()

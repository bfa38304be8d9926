"""Small models and data that many tests share."""

import io
import json
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
import torch
from detectron2.structures import Boxes, Instances

from mcsam_d2.cli import common
from mcsam_d2.cli.main import main
from mcsam_d2.engine.settings import load_config
from mcsam_d2.modeling.masks import BoxedMasks
from mcsam_d2.modeling.sam.weights import stock_encoder

ROOT = Path(__file__).parents[1]
CONFIGS = {"proposed": ROOT / "configs/fast.yaml", "learned": ROOT / "configs/mcsam/ssdd.yaml"}
CONFIGS["rcnn"] = ROOT / "configs/sbfpn/fast.yaml"
_SMALL = {
    "proposed": {
        "INPUT.CROP_SIZE": 96,
        "INPUT.CELL_SIZE": 48,
        "MODEL.SAM.DEPTH": 3,
        "MODEL.SAM.NECK_WIDTH": 64,
        "MODEL.SAM.MONA.FIRST_BLOCK": 1,
    },
    "learned": {"INPUT.IMAGE_SIZE": 96, "MODEL.MASK2FORMER.NUM_QUERIES": 10, "MODEL.ACTIVATION_CHECKPOINTING": False},
    "rcnn": {
        "INPUT.CROP_SIZE": 96,
        "INPUT.CELL_SIZE": 48,
        "MODEL.RESNETS.WEIGHTS": "",
        "MODEL.RESNETS.NORM": "BN",
        "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
        "MODEL.RESNETS.RES2_OUT_CHANNELS": 8,
        "MODEL.RESNETS.WIDTH_PER_GROUP": 2,
        "MODEL.BACKBONE.FREEZE_AT": 0,
        "MODEL.FPN.OUT_CHANNELS": 16,
        "MODEL.RPN.POST_NMS_TOPK_TEST": 40,
        "MODEL.ROI_BOX_HEAD.FC_DIM": 32,
        "MODEL.ROI_MASK_HEAD.NUM_CONV": 1,
        "MODEL.ROI_MASK_HEAD.CONV_DIM": 8,
        "MODEL.RETINANET.NUM_CONVS": 1,
    },
}


def random_sam(seed=0):
    """A tiny stock encoder. Its position tables start at zero, which would hide mistakes, so they are filled."""
    torch.manual_seed(seed)
    sam = stock_encoder("test").eval()
    for name, parameter in sam.named_parameters():
        if "pos" in name:
            torch.nn.init.normal_(parameter, std=0.3)
    return sam


def save_sam(path, seed=0):
    """Write a file laid out as SAM's original checkpoints are."""
    state = {f"image_encoder.{key}": value for key, value in random_sam(seed).state_dict().items()}
    torch.save({**state, "mask_decoder.iou_token.weight": torch.zeros(1, 256)}, path)
    return path


def small_options(queries, sam_file, **changes):
    """KEY VALUE pairs that shrink a shipped config. Keys in `changes` have `__` for the dots."""
    values = {
        "MODEL.DEVICE": "cpu",
        "MODEL.PRECISION": "fp32",
        "MODEL.SAM.VARIANT": "test",
        "MODEL.SAM.WEIGHTS": sam_file,
        "MODEL.SAM.MONA.WIDTH": 8,
        "MODEL.MASK2FORMER.WIDTH": 64,
        "MODEL.MASK2FORMER.MASK_WIDTH": 32,
        "MODEL.MASK2FORMER.HEADS": 4,
        "MODEL.MASK2FORMER.PIXEL_LAYERS": 1,
        "MODEL.MASK2FORMER.PIXEL_FFN": 64,
        "MODEL.MASK2FORMER.QUERY_LAYERS": 2,
        "MODEL.MASK2FORMER.QUERY_FFN": 64,
        "MODEL.LOSS.POINTS": 400,
        "SOLVER.IMS_PER_BATCH": 2,
        "SOLVER.MAX_ITER": 4,
        **_SMALL[queries],
        **{key.replace("__", "."): value for key, value in changes.items()},
    }
    return [str(item) for pair in values.items() for item in pair]


def small_config(queries, sam_file, **changes):
    return load_config(str(CONFIGS[queries]), small_options(queries, sam_file, **changes))[0]


def training_item(boxes_xyxy, size_hw=(96, 96), seed=0):
    """A noisy image whose objects, all of class 0, are bright boxes."""
    image = torch.randint(0, 100, (3, *size_hw), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    for x0, y0, x1, y1 in boxes_xyxy:
        image[:, y0:y1, x0:x1] += 120
    masks = BoxedMasks.from_patches((np.full((d - b, c - a), 255, np.uint8), a, b) for a, b, c, d in boxes_xyxy)
    classes = torch.zeros(len(masks), dtype=torch.int64)
    instances = Instances(size_hw, gt_classes=classes, gt_boxes=Boxes(masks.boxes_xyxy.float()), gt_masks=masks)
    return {"image": image, "instances": instances, "file_names": ["generated"]}


def rectangle(x0, y0, x1, y1):
    return [[x0, y0, x1, y0, x1, y1, x0, y1]]


def write_coco(folder, images, categories=None, size_hw=(96, 96), name="labels"):
    """`images` lists each image's (category id, box); the objects are painted white on black. Ids start at 0."""
    content = {"images": [], "annotations": []}
    content["categories"] = [{"id": key, "name": text} for key, text in (categories or {1: "ship"}).items()]
    for index, objects in enumerate(images):
        pixels = np.zeros(size_hw, np.uint8)
        for category, (x0, y0, x1, y1) in objects:
            pixels[y0:y1, x0:x1] = 255
            entry = {"image_id": index, "category_id": category, "segmentation": rectangle(x0, y0, x1, y1)}
            content["annotations"].append({"id": len(content["annotations"]), **entry})
        cv2.imwrite(str(folder / f"{name}{index}.png"), pixels)
        entry = {"id": index, "file_name": f"{name}{index}.png", "height": size_hw[0], "width": size_hw[1]}
        content["images"].append(entry)
    (folder / f"{name}.json").write_text(json.dumps(content))
    return folder / f"{name}.json"


def run_script(script, *arguments):
    command = [sys.executable, ROOT / script, *arguments]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)


def call(script, *arguments):
    with patch.object(common, "_LOGGERS", ()), patch.object(sys, "argv", ["script", *map(str, arguments)]):  # noqa: SIM117
        with redirect_stdout(io.StringIO()) as printed:
            script()
    return printed.getvalue()


def mcsam(*arguments):
    return call(main, *arguments)


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.json").read_text().splitlines()]


def fix_sample_points(patch):
    """Give every mask the same random points, in whatever order the masks come."""
    rand = torch.rand
    points = rand(2000, 2, generator=torch.Generator().manual_seed(0))

    def fixed(*size, **options):
        return points[: size[1]].repeat(size[0], 1, 1) if size[2:] == (2,) else rand(*size, **options)

    patch.setattr(torch, "rand", fixed)


@torch.no_grad()
def shake(module, deviation=0.1):
    """Move the trained weights off their start, where zeros and identities would hide mistakes."""
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter += deviation * torch.randn_like(parameter)
    return module

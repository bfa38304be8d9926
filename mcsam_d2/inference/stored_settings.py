"""The config keys that a model file holds: all that rebuilds the model, and no path, address or device."""

import json
from collections.abc import Mapping
from functools import reduce
from typing import Any

from detectron2.config import CfgNode

from mcsam_d2.config import has_sam


def _keys(node: str, names: str) -> tuple[str, ...]:
    return tuple(f"{node}.{name}" for name in names.split())


# A file without these was trained with these values, whatever a config says now.
_IMPLIED = {
    **{"INPUT.BANDS": [], "INPUT.DECIBELS": False, "INPUT.NODATA": [], "INPUT.GROUND_RESOLUTION": []},
    **{"MODEL.MASK2FORMER.MASK_STRIDE": 4, "MODEL.SAM.ADAPTER": "mona"},
}
_ALWAYS = (
    *_keys("MODEL", "META_ARCHITECTURE BACKBONE.NAME CLASS_NAMES CLASS_IDS PIXEL_MEAN PIXEL_STD"),
    *_keys("INPUT", "FORMAT IMAGE_SIZE SCALE BANDS DECIBELS NODATA SOURCE_SIZE GROUND_RESOLUTION"),
)
_SAM = (
    *_keys("MODEL.SAM", "VARIANT DEPTH NECK_WIDTH AGGREGATOR_WIDTH DETAIL_WIDTH ADAPTER"),
    *_keys("MODEL.SAM", "MONA.FIRST_BLOCK MONA.WIDTH LORA.RANK LORA.ALPHA"),
)
_RESNET = (
    "MODEL.BACKBONE.FREEZE_AT",
    *_keys("MODEL.RESNETS", "DEPTH OUT_FEATURES NUM_GROUPS WIDTH_PER_GROUP NORM ACTIVATION STRIDE_IN_1X1"),
    *_keys("MODEL.RESNETS", "RES5_DILATION RES2_OUT_CHANNELS STEM_OUT_CHANNELS"),
    *_keys("MODEL.RESNETS", "DEFORM_ON_PER_STAGE DEFORM_MODULATED DEFORM_NUM_GROUPS"),
)
_FPN = _keys("MODEL.FPN", "IN_FEATURES OUT_CHANNELS NORM FUSE_TYPE")
_SBFPN = (
    *_keys("MODEL.SBFPN", "BODY LAYERS BOTTOM_UP SKIPS ATTENTION PLACEMENT KEY_STRIDE"),
    *_keys("MODEL.SBFPN", "EXPERTS LINK_GATES GATE_THRESHOLD STATIC PRUNED"),
)
_ANCHORS = _keys("MODEL.ANCHOR_GENERATOR", "SIZES ASPECT_RATIOS OFFSET")
_HEADS = {
    "Mask2Former": (
        *_keys("MODEL.MASK2FORMER", "QUERIES NUM_QUERIES WIDTH MASK_WIDTH MASK_STRIDE HEADS"),
        *_keys("MODEL.MASK2FORMER", "PIXEL_LAYERS PIXEL_FFN QUERY_LAYERS QUERY_FFN"),
    ),
    "ScaledRCNN": (
        *_ANCHORS,
        *_keys("MODEL", "MASK_ON PROPOSAL_GENERATOR.MIN_SIZE"),
        *_keys("MODEL.RPN", "HEAD_NAME IN_FEATURES CONV_DIMS BBOX_REG_WEIGHTS NMS_THRESH"),
        *_keys("MODEL.RPN", "PRE_NMS_TOPK_TEST POST_NMS_TOPK_TEST"),
        *_keys("MODEL.ROI_HEADS", "NAME IN_FEATURES IOU_THRESHOLDS SCORE_THRESH_TEST NMS_THRESH_TEST"),
        *_keys("MODEL.ROI_BOX_HEAD", "NUM_FC FC_DIM BBOX_REG_WEIGHTS CLS_AGNOSTIC_BBOX_REG"),
        *_keys("MODEL.ROI_BOX_CASCADE_HEAD", "BBOX_REG_WEIGHTS IOUS"),
        "MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK",
        *(
            key
            for head in ("MODEL.ROI_BOX_HEAD", "MODEL.ROI_MASK_HEAD")
            for key in _keys(head, "NAME NUM_CONV CONV_DIM NORM POOLER_TYPE POOLER_RESOLUTION POOLER_SAMPLING_RATIO")
        ),
    ),
    "ScaledRetinaNet": (
        *_ANCHORS,
        *_keys("MODEL.RETINANET", "IN_FEATURES NUM_CONVS NORM BBOX_REG_WEIGHTS"),
        *_keys("MODEL.RETINANET", "SCORE_THRESH_TEST TOPK_CANDIDATES_TEST NMS_THRESH_TEST"),
    ),
}
_ALLOWED = {*_ALWAYS, *_SAM, *_RESNET, *_FPN, *_SBFPN, *(key for keys in _HEADS.values() for key in keys)}


def settings_of(cfg: CfgNode) -> dict[str, Any]:
    """Those of the parts that this model has."""
    backbone = cfg.MODEL.BACKBONE.NAME
    keys = [*_ALWAYS, *(_SAM if has_sam(cfg) else _RESNET), *_HEADS.get(cfg.MODEL.META_ARCHITECTURE, ())]
    keys += _FPN * ("fpn" in backbone) + _SBFPN * (backbone == "build_sbfpn_backbone")
    return json.loads(json.dumps({key: reduce(getattr, key.split("."), cfg) for key in keys}))


def read_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Without any key that a file may not set."""
    return _IMPLIED | {key: value for key, value in stored.items() if key in _ALLOWED}

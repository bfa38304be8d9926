# Mask R-CNN on SBFPN and ResNet-50, without a schedule or data. The neck is the paper's: see mcsam_d2/config.py.
_BASE_: ../base.yaml
MODEL:
  META_ARCHITECTURE: ScaledRCNN
  BACKBONE:
    NAME: build_sbfpn_backbone
  RESNETS:
    WEIGHTS: timm/resnet50.a1_in1k
    STRIDE_IN_1X1: False
    OUT_FEATURES: [res2, res3, res4, res5]
  ANCHOR_GENERATOR:
    SIZES: [[32], [64], [128], [256], [512]]
  RPN:
    IN_FEATURES: [p2, p3, p4, p5, p6]
    PRE_NMS_TOPK_TRAIN: 2000
    PRE_NMS_TOPK_TEST: 1000
    POST_NMS_TOPK_TRAIN: 1000
    POST_NMS_TOPK_TEST: 1000
  ROI_HEADS:
    NAME: StandardROIHeads
    IN_FEATURES: [p2, p3, p4, p5]
  ROI_BOX_HEAD:
    NAME: FastRCNNConvFCHead
    NUM_FC: 2
    POOLER_RESOLUTION: 7
  ROI_MASK_HEAD:
    NUM_CONV: 4
INPUT:
  IMAGE_SIZE: 800
SOLVER:
  IMS_PER_BATCH: 4
  IMS_PER_PASS: 4
  BASE_LR: 0.0001
  WEIGHT_DECAY: 0.05
  CLIP_GRADIENTS:
    CLIP_VALUE: 35.0

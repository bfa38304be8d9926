# The paper's neck and training on ResNet-50, for modest hardware. Such batches are too small to train its norms.
_BASE_: model.yaml
MODEL:
  ANCHOR_GENERATOR:
    SIZES: [[16], [32], [64], [128], [256]]
  ROI_HEADS:
    LABEL_SMOOTHING: 0.1
    SCORE_THRESH_TEST: 0.1 # With smoothing, the background scores up to 0.05.
INPUT:
  IMAGE_SIZE: 512
  MIXUP_SHARE: 0.5
DATASETS:
  TRAIN: [ssdd_train]
  TEST: [ssdd_val]
SOLVER:
  EPOCHS: 100.0
  WARMUP_FRACTION: 0.086 # 2,000 steps.
  CHECKPOINT_PERIOD: 500
OUTPUT_DIR: output/sbfpn_ssdd

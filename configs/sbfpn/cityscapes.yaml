_BASE_: paper.yaml
INPUT:
  IMAGE_SIZE: 2048
DATASETS:
  TRAIN: [cityscapes_train]
  TEST: [cityscapes_val]
SOLVER:
  MAX_ITER: 150000
  WARMUP_FRACTION: 0.013333 # 2,000 steps.
OUTPUT_DIR: output/sbfpn_cityscapes

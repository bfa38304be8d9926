_BASE_: paper.yaml
INPUT: # The patches are 800 px already, and those of small scenes keep their size.
  IMAGE_SIZE: 0
  SCALE: 1.0
DATASETS:
  TRAIN: [isaid_train]
  TEST: [isaid_val]
SOLVER:
  MAX_ITER: 350000
  WARMUP_FRACTION: 0.005714 # 2,000 steps.
OUTPUT_DIR: output/sbfpn_isaid

# The shipped model sar-ships: an hour's steps on 2 cores, at the scale that `mcsam train` chose.
_BASE_: ../fast.yaml
MODEL:
  MASK2FORMER:
    MASK_STRIDE: 4
INPUT:
  SCALE: 1.14
DATASETS:
  TRAIN: [ssdd_train]
  TEST: [ssdd_val]
SOLVER:
  MAX_ITER: 12806
OUTPUT_DIR: output/sar-ships

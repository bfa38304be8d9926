# The shipped model aerial-10: an hour's steps on 2 cores, at the scale that `mcsam train` chose.
_BASE_: ../fast.yaml
MODEL:
  MASK2FORMER:
    MASK_STRIDE: 4
INPUT:
  SCALE: 0.62
DATASETS:
  TRAIN: [nwpu_train]
  TEST: [nwpu_val]
SOLVER:
  MAX_ITER: 12567
OUTPUT_DIR: output/aerial-10

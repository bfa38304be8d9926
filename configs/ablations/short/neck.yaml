_BASE_: ../../sbfpn/fast.yaml
DATASETS:
  TRAIN: [ssdd_train]
  TEST: [ssdd_val]
SOLVER:
  MAX_ITER: 800
OUTPUT_DIR: output/short_neck

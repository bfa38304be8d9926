_BASE_: ../../fast.yaml
DATASETS:
  TRAIN: [ssdd_train]
  TEST: [ssdd_val]
SOLVER:
  MAX_ITER: 2000
OUTPUT_DIR: output/short_adapter

_BASE_: paper.yaml
DATASETS:
  TRAIN: [airbus_train]
  TEST: [airbus_test]
SOLVER:
  MAX_ITER: 500000
  WARMUP_FRACTION: 0.004 # 2,000 steps.
OUTPUT_DIR: output/sbfpn_airbus

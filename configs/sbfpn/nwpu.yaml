_BASE_: ssdd.yaml
INPUT:
  IMAGE_SIZE: 800
DATASETS:
  TRAIN: [nwpu_train]
  TEST: [nwpu_val]
SOLVER:
  WARMUP_FRACTION: 0.154 # 2,000 steps.
OUTPUT_DIR: output/sbfpn_nwpu

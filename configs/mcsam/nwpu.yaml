_BASE_: paper.yaml
DATASETS:
  TRAIN: [nwpu_train]
  TEST: [nwpu_val]
OUTPUT_DIR: output/mcsam_nwpu

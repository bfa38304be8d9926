_BASE_: paper.yaml
DATASETS:
  TRAIN: [whu_train]
  TEST: [whu_test]
OUTPUT_DIR: output/mcsam_whu

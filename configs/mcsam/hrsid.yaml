_BASE_: paper.yaml
MODEL:
  MASK2FORMER:
    NUM_QUERIES: 30
DATASETS:
  TRAIN: [hrsid_train]
  TEST: [hrsid_test]
OUTPUT_DIR: output/mcsam_hrsid

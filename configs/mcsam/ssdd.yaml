_BASE_: paper.yaml
MODEL:
  MASK2FORMER:
    NUM_QUERIES: 30 # As the paper has for its radar ships.
DATASETS:
  TRAIN: [ssdd_train]
  TEST: [ssdd_val]
OUTPUT_DIR: output/mcsam_ssdd

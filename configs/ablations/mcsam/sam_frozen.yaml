# Tables III and IV: SAM SEG.
_BASE_: ../../mcsam/hrsid.yaml
MODEL:
  SAM:
    ADAPTER: none
OUTPUT_DIR: output/mcsam_sam_frozen

# Table IV: LoRA.
_BASE_: ../../mcsam/hrsid.yaml
MODEL:
  SAM:
    ADAPTER: lora
OUTPUT_DIR: output/mcsam_sam_lora

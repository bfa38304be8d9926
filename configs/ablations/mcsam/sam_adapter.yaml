# Table IV: Adapter.
_BASE_: ../../mcsam/hrsid.yaml
MODEL:
  SAM:
    ADAPTER: adapter
OUTPUT_DIR: output/mcsam_sam_adapter

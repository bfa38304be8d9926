# Tables III and IV: MC-SAM SEG.
_BASE_: ../../mcsam/hrsid.yaml
OUTPUT_DIR: output/mcsam_sam_mona

# Mask R-CNN on SBFPN and the SAM-Mona encoder.
_BASE_: ../ssdd.yaml
MODEL:
  SBFPN:
    BODY: build_sam_backbone
  ACTIVATION_CHECKPOINTING: True
OUTPUT_DIR: output/sbfpn_sam

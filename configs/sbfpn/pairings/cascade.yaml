_BASE_: ../ssdd.yaml
MODEL:
  ROI_HEADS:
    NAME: CascadeROIHeads
  ROI_BOX_HEAD:
    CLS_AGNOSTIC_BBOX_REG: True
OUTPUT_DIR: output/sbfpn_cascade

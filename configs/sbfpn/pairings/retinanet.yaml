# It finds boxes alone.
_BASE_: ../ssdd.yaml
MODEL:
  META_ARCHITECTURE: ScaledRetinaNet
  ROI_HEADS:
    LABEL_SMOOTHING: 0.0
  FPN:
    IN_FEATURES: [res3, res4, res5]
  ANCHOR_GENERATOR:
    SIZES: [[16, 20, 25], [32, 40, 51], [64, 81, 102], [128, 161, 203], [256, 323, 406]]
OUTPUT_DIR: output/sbfpn_retinanet

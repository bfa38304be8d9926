# Skips from the layer's inputs.
_BASE_: 2_bottom_up.yaml
MODEL:
  SBFPN:
    SKIPS: True
OUTPUT_DIR: output/sbfpn_3_skips

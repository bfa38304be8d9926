# Two stacked layers.
_BASE_: 3_skips.yaml
MODEL:
  SBFPN:
    LAYERS: 2
OUTPUT_DIR: output/sbfpn_4_two_layers

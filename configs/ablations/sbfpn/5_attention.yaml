# CA-SA on the bottom-up path.
_BASE_: 4_two_layers.yaml
MODEL:
  SBFPN:
    ATTENTION: CA-SA
OUTPUT_DIR: output/sbfpn_5_attention

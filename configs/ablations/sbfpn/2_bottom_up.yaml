# A bottom-up path.
_BASE_: 1_baseline.yaml
MODEL:
  SBFPN:
    BOTTOM_UP: True
OUTPUT_DIR: output/sbfpn_2_bottom_up

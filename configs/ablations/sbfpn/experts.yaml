# In the place of CA-SA, routed experts; and gates on the links.
_BASE_: 5_attention.yaml
MODEL:
  SBFPN:
    ATTENTION: experts
    LINK_GATES: True
OUTPUT_DIR: output/sbfpn_experts

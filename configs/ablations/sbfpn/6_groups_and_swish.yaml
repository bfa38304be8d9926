# ResNeXt-101, with Swish.
_BASE_: 5_attention.yaml
MODEL:
  RESNETS:
    WEIGHTS: timm/resnext101_32x4d.gluon_in1k
    NUM_GROUPS: 32
    WIDTH_PER_GROUP: 4
    ACTIVATION: swish
    NORM: SyncBN # A rung earlier than in the paper: frozen norms cannot follow the new activation.
OUTPUT_DIR: output/sbfpn_6_groups_and_swish

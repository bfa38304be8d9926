# Table III: a frozen ImageNet ViT-B.
_BASE_: vit_mona.yaml
MODEL:
  SAM:
    ADAPTER: none
OUTPUT_DIR: output/mcsam_vit_frozen

# Table III: an ImageNet ViT-B with Mona.
_BASE_: ../../mcsam/hrsid.yaml
MODEL:
  SAM:
    VARIANT: imagenet_vit_b
  PIXEL_MEAN: [127.5, 127.5, 127.5]
  PIXEL_STD: [127.5, 127.5, 127.5]
OUTPUT_DIR: output/mcsam_vit_mona

# AdamW, cosine, mixup, label smoothing and mixed precision, for 500,000 steps.
_BASE_: ../../sbfpn/airbus.yaml
OUTPUT_DIR: output/sbfpn_7_training

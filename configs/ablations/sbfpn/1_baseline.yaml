# Mask R-CNN on ResNet-101 and FPN, which is SBFPN with its additions off, with the usual SGD recipe.
_BASE_: ../../sbfpn/model.yaml
MODEL:
  PRECISION: fp32
  RESNETS:
    WEIGHTS: timm/resnet101.tv_in1k
    DEPTH: 101
  SBFPN:
    LAYERS: 1
    BOTTOM_UP: False
    SKIPS: False
    ATTENTION: none
DATASETS:
  TRAIN: [airbus_train]
  TEST: [airbus_test]
SOLVER:
  MAX_ITER: 350000
  OPTIMIZER: sgd
  BASE_LR: 0.005
  WEIGHT_DECAY: 0.0001
  DECAY: steps
  WARMUP_FRACTION: 0.001429 # 500 steps.
OUTPUT_DIR: output/sbfpn_1_baseline

# The SBFPN paper's last rung, without a data set. It gives no batch, rate or strengths; those are ours.
_BASE_: model.yaml
MODEL:
  RESNETS:
    WEIGHTS: timm/resnext101_32x4d.gluon_in1k
    DEPTH: 101
    NUM_GROUPS: 32
    WIDTH_PER_GROUP: 4
    ACTIVATION: swish
    NORM: SyncBN
  ROI_HEADS:
    LABEL_SMOOTHING: 0.1
    SCORE_THRESH_TEST: 0.1 # With smoothing, the background scores up to 0.05.
INPUT:
  MIXUP_SHARE: 0.5

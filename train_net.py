#!/usr/bin/env python3
"""Train, resume or evaluate a model: python train_net.py --config-file configs/fast.yaml [KEY VALUE ...]"""

from mcsam_d2.cli.train_net import main

if __name__ == "__main__":
    main()

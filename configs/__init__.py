"""The shipped configs, installed as `mcsam_d2.configs`."""

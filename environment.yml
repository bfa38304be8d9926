# Everything that `make env` installs. The Makefile adds the CPU or the CUDA build of Detectron2.
channels:
  - conda-forge
dependencies:
  - python=3.12
  - detectron2=0.6
  - segment-anything
  - fvcore
  - pycocotools
  - py-opencv
  - rasterio
  - scipy
  - safetensors
  - huggingface_hub
  - tensorboard
  - ninja
  - pip
  - setuptools
  # Tests and checks
  - transformers
  - pytest
  - hypothesis
  - ruff
  - mypy

# Everything that `make env` installs. tools/bootstrap.py adds what differs between the CPU and the CUDA build.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch=2.10
  - detectron2=0.6
  - segment-anything=1.0
  - fvcore
  - pycocotools>=2.0.7,<3
  - py-opencv>=4.8,<5
  - libopencv=*=headless* # no Qt
  - numpy>=2,<3
  - rasterio>=1.4,<2
  - libgdal-jp2openjpeg # JPEG 2000
  - shapely>=2.1,<3
  - pyogrio>=0.10
  - pyproj>=3.6,<4
  - distributed # Dask, for --scheduler
  - tqdm
  - msgspec>=0.19
  - scipy>=1.11,<2
  - safetensors>=0.4
  - huggingface_hub>=1,<2
  - tensorboard>=2.14,<3
  - pyyaml>=6
  - ninja
  - pip
  - setuptools>=77
  # Tests and checks. Those pinned to a minor version can fail unchanged code with the next.
  - transformers=5.17
  - pytest>=9,<10
  - pytest-xdist
  - hypothesis>=6,<7
  - psutil
  - ruff=0.16
  - mypy=1.20

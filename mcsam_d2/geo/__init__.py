"""Where pixels lie on Earth, and vector files. No torch."""

import rasterio  # noqa: F401, it tells GDAL where PROJ's data is. Without that, importing pyogrio prints an error.

"""A trained model with all that lies round it: pixels in, `Detections` out."""

import os
import threading
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from torch import nn

from mcsam_d2.errors import InputError
from mcsam_d2.imagery.read import image_size, read_array, read_image
from mcsam_d2.imagery.settings import PixelSettings
from mcsam_d2.imagery.sizing import Sizing
from mcsam_d2.inference.detections import Detections
from mcsam_d2.inference.predict import predict
from mcsam_d2.inference.threshold import check_threshold, or_default
from mcsam_d2.modeling.masks import BoxedMasks

_MOST_BANDS = 16  # Tells rasterio's (bands, H, W) from a very low image.


class Predictor:
    """What `mcsam_d2.load` returns. Threads may share one; they take turns at the model."""

    def __init__(self, model: nn.Module, cfg: CfgNode, threshold: float | None = None) -> None:
        self.class_names: tuple[str, ...] = tuple(cfg.MODEL.CLASS_NAMES)
        self.class_ids: tuple[Any, ...] = tuple(cfg.MODEL.CLASS_IDS)
        if len(self.class_ids) != len(self.class_names):  # A config gave only the names.
            self.class_ids = tuple(range(len(self.class_names)))
        self.threshold = or_default(threshold)
        self.scale: float | None = cfg.INPUT.SCALE or None  # None: every image is fitted into one square.
        self._model: Any = model.eval()
        self._settings, self._sizing = PixelSettings.from_config(cfg), Sizing(cfg.INPUT.IMAGE_SIZE, cfg.INPUT.SCALE)
        self._lock = threading.Lock()

    def predict(self, image: str | os.PathLike[str] | np.ndarray, threshold: float | None = None) -> Detections:
        """The objects that score at least `threshold`; by default, `self.threshold`.

        `image` is a file, or an array of `(H, W)` or `(H, W, bands)` that is read as a file of its values would be.
        Colours are in RGB order.
        """
        threshold = self.threshold if threshold is None else threshold
        check_threshold(threshold, "The threshold")
        pixels = self._read(image)
        with self._lock:
            # The model then draws no mask for what scores lower.
            before, self._model.threshold = self._model.threshold, threshold
            try:
                found = predict(self._model, pixels)
            finally:
                self._model.threshold = before
        masks = found.pred_masks if found.has("pred_masks") else BoxedMasks.from_boxes(found.pred_boxes.tensor)
        return Detections(
            scores=found.scores.numpy(),
            boxes_xyxy=masks.boxes_xyxy.numpy(),
            masks=[crop > 0 for crop in masks.crops],
            class_indices=found.pred_classes.numpy(),
            classes=tuple(zip(self.class_ids, self.class_names, strict=True)),
            image=pixels,
        )

    def _read(self, image: object) -> np.ndarray:
        if isinstance(image, str | os.PathLike):
            path = os.path.expanduser(image)  # noqa: PTH111, pathlib raises for an unknown user.
            self._sizing.check(path, *image_size(path))
            return read_image(path, self._settings)
        if not isinstance(image, np.ndarray):
            raise InputError(f"The image is a {type(image).__name__}. Give a path, or a numpy array of its values.")
        if image.ndim == 3 and image.shape[0] <= _MOST_BANDS < min(image.shape[1:]):
            raise InputError(
                f"The array has the shape {image.shape}, with its bands first. "
                "Give (height, width, bands), as np.moveaxis(array, 0, -1) does."
            )
        pixels = read_array(image, self._settings)
        self._sizing.check("The array", *pixels.shape[:2])
        return pixels.copy()  # The caller may reuse its array, or have made it read-only.

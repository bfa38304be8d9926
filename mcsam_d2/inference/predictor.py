"""A trained model with all that lies round it: pixels in, `Detections` out."""

import hashlib
import json
import os
import threading
from functools import cached_property
from typing import Any

import numpy as np
import safetensors.torch
from detectron2.config import CfgNode
from torch import nn

from mcsam_d2.errors import InputError
from mcsam_d2.files import user_path
from mcsam_d2.geo.place import read_place
from mcsam_d2.imagery.read import image_size, read_array, read_image
from mcsam_d2.imagery.settings import PixelSettings
from mcsam_d2.imagery.sizing import Sizing, check_working_size, resized_hw
from mcsam_d2.inference.detections import Detections, Found
from mcsam_d2.inference.model_file import own_tensors
from mcsam_d2.inference.predict import predict
from mcsam_d2.inference.stored_settings import settings_of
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
        self.classes = tuple(zip(self.class_ids, self.class_names, strict=True))
        self.pixel_settings, self.sizing = PixelSettings.from_config(cfg), Sizing.from_config(cfg)
        self.device: str = cfg.MODEL.DEVICE
        self._model: Any = model.eval()
        self._stored, self._lock = settings_of(cfg), threading.Lock()

    @cached_property
    def fingerprint(self) -> str:
        """Of the weights and settings. It is the same on every machine."""
        weights = safetensors.torch.save(own_tensors(self._model))
        return hashlib.sha256(json.dumps(self._stored).encode() + weights).hexdigest()

    def predict(self, image: str | os.PathLike[str] | np.ndarray, threshold: float | None = None) -> Detections:
        """The objects that score at least `threshold`; by default, `self.threshold`.

        `image` is a file, or an array of `(H, W)` or `(H, W, bands)` that is read as a file of its values would be.
        Colours are in RGB order.
        """
        threshold = self.threshold if threshold is None else threshold
        check_threshold(threshold, "The threshold")
        pixels, working_hw = self._read(image)
        return Detections(**vars(self.find(pixels, working_hw, threshold)), classes=self.classes, image=pixels)

    def find(self, pixels: np.ndarray, working_hw: tuple[int, int], threshold: float) -> Found:
        """In `(H, W, 3)` uint8 pixels, which the model sees at `working_hw`."""
        with self._lock:
            # The model then draws no mask for what scores lower.
            before, self._model.threshold = self._model.threshold, threshold
            try:
                found = predict(self._model, pixels, working_hw)
            finally:
                self._model.threshold = before
        masks = found.pred_masks if found.has("pred_masks") else BoxedMasks.from_boxes(found.pred_boxes.tensor)
        crops = [crop > 0 for crop in masks.crops]
        return Found(found.scores.numpy(), masks.boxes_xyxy.numpy(), crops, found.pred_classes.numpy())

    def _read(self, image: object) -> tuple[np.ndarray, tuple[int, int]]:
        if isinstance(image, str | os.PathLike):
            path = user_path(image)
            size_hw = image_size(path)
            working_hw = self.sizing.working_hw(*size_hw)
            if self.sizing.resolution_m and (resolution := read_place(path).resolution_m()):
                working_hw = resized_hw(*size_hw, self.sizing.scene_factors(path, resolution))
            check_working_size(path, working_hw)
            return read_image(path, self.pixel_settings), working_hw
        if not isinstance(image, np.ndarray):
            raise InputError(f"The image is a {type(image).__name__}. Give a path, or a numpy array of its values.")
        if image.ndim == 3 and image.shape[0] <= _MOST_BANDS < min(image.shape[1:]):
            raise InputError(
                f"The array has the shape {image.shape}, with its bands first. "
                "Give (height, width, bands), as np.moveaxis(array, 0, -1) does."
            )
        pixels = read_array(image, self.pixel_settings).copy()  # The caller may reuse its array.
        self.sizing.check("The array", *pixels.shape[:2])
        return pixels, self.sizing.working_hw(*pixels.shape[:2])

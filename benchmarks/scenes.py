"""Time and memory of predicting a scene with a model that costs almost nothing, against SAHI with the same model.

Each run has its own process on one core, and is timed after a small scene has warmed it up. SAHI is timed if it is
installed. It gets 8-bit pixels and masks cut to their boxes, skips its pass over the whole image, and writes no file.
"""

import argparse
import multiprocessing
import os
import re
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cv2
import numpy as np
import rasterio

from mcsam_d2.imagery.settings import DEFAULT
from mcsam_d2.imagery.sizing import Sizing
from mcsam_d2.inference.detections import Found

TILE_PX, OVERLAP_PX = 1024, 128
CELL_PX = 63  # Each holds one object, which makes 100,000 in 20,000 px.
FILES = {
    "8-bit": {"dtype": "uint8", "tiled": True},
    "16-bit": {"dtype": "uint16", "tiled": True},
    "16-bit, strips": {"dtype": "uint16"},
    "16-bit, deflate": {"dtype": "uint16", "tiled": True, "compress": "deflate", "zlevel": 1},
}


class Bright:
    """Every bright patch is an object."""

    classes, pixel_settings, sizing, threshold, fingerprint = ((1, "ship"),), DEFAULT, Sizing(0, 1), 0.5, "bright"
    seconds = 0.0

    def find(self, pixels: np.ndarray, *_: object) -> Found:
        start = time.thread_time()
        _, numbers, boxes, _ = cv2.connectedComponentsWithStats((pixels[..., 0] > 150).view(np.uint8))
        rows = enumerate(boxes[1:].tolist(), 1)
        found = Found.of([(0.9, 0, numbers[y : y + h, x : x + w] == n, x, y) for n, (x, y, w, h, _) in rows])
        self.seconds += time.thread_time() - start
        return found


def write_scene(path: Path, side_px: int, **options: Any) -> int:
    """Slanted ellipses up to 56 px long on noise. Returns their number."""
    rng, cells, band_px = np.random.default_rng(0), side_px // CELL_PX, 16 * CELL_PX
    place = {"crs": "EPSG:32631", "transform": rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 5_000_000)}
    with rasterio.open(path, "w", "GTiff", side_px, side_px, 1, nodata=0, **place, **options) as file:
        for top in range(0, side_px, band_px):
            values = np.zeros((min(band_px, side_px - top), side_px), np.uint8)
            for row, column in np.ndindex(len(values) // CELL_PX, cells):
                centre = (int((column + 0.5) * CELL_PX), int((row + 0.5) * CELL_PX))
                cv2.ellipse(
                    values, centre, rng.integers((8, 3), (29, 9)).tolist(), rng.uniform(0, 180), 0, 360, 180, -1
                )
            gain = 1 if options["dtype"] == "uint8" else 16
            noisy = values * np.uint16(gain) + rng.integers(10 * gain, 70 * gain, values.shape, np.uint16)
            file.write(noisy.astype(options["dtype"]), 1, window=((top, top + len(values)), (0, side_px)))
    return cells**2


def ours(path: Path, model: Bright) -> int:
    from mcsam_d2.scenes.run import Prediction

    return Prediction(path, path.with_suffix(".gpkg"), tile=TILE_PX, overlap=OVERLAP_PX, overwrite=True).run(model)


def sahi(path: Path, model: Bright) -> int:
    from PIL import Image
    from sahi.models.base import DetectionModel
    from sahi.predict import get_sliced_prediction
    from sahi.prediction import ObjectPrediction
    from sahi.utils.cv import get_coco_segmentation_from_bool_mask

    class Wrapped(DetectionModel):
        def perform_inference(self, image: np.ndarray) -> None:
            self._original_predictions = model.find(image)

        def _create_object_prediction_list_from_original_predictions(self, shift_amount_list, full_shape_list):
            found, objects = self._original_predictions, []
            place = {"shift_amount": shift_amount_list[0], "full_shape": full_shape_list[0]}
            for box, mask in zip(found.boxes_xyxy.tolist(), found.masks, strict=True):
                rings = get_coco_segmentation_from_bool_mask(mask)
                if rings := [(np.reshape(ring, (-1, 2)) + box[:2]).ravel().tolist() for ring in rings]:
                    objects.append(ObjectPrediction(box, 0, "ship", rings, 0.9, **place))
            self._object_prediction_list_per_image = [objects]

    Image.MAX_IMAGE_PIXELS = None
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)  # It warns of each GeoTIFF tag.
    tiling = (TILE_PX, TILE_PX, OVERLAP_PX / TILE_PX, OVERLAP_PX / TILE_PX)
    wrapped = Wrapped(device="cpu", load_at_init=False)
    return len(get_sliced_prediction(str(path), wrapped, *tiling, False, verbose=0).object_prediction_list)


def measure(contender: Any, small: Path, path: Path) -> tuple[int, float, float, int]:
    """The objects, the seconds in all and without the model's, and the process's peak memory in MB."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    cv2.setNumThreads(1)
    contender(small, Bright())
    model, start = Bright(), time.perf_counter()
    count = contender(path, model)
    seconds = time.perf_counter() - start
    peak_kb = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return count, seconds, seconds - model.seconds, peak_kb // 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", type=int, nargs="+", default=[2000, 6000, 20_000], metavar="PX")
    parser.add_argument("--files", nargs="+", default=list(FILES), choices=FILES)
    args = parser.parse_args()
    print("| Side | File | | Objects found | Seconds | Without the model | Megapixels a second | Peak memory |")
    print("| --- " * 8 + "|")
    with TemporaryDirectory() as folder:
        small, path = Path(folder, "small.tif"), Path(folder, "scene.tif")
        write_scene(small, 1100, **FILES["8-bit"])
        for side, kind in ((side, kind) for side in args.sides for kind in args.files):
            objects = write_scene(path, side, **FILES[kind])
            for contender in (ours, sahi) if kind == "8-bit" and find_spec("sahi") else (ours,):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    count, whole, rest, peak = pool.submit(measure, contender, small, path).result()
                cells = [
                    f"{side:,}",
                    kind,
                    contender.__name__,
                    f"{count:,} of {objects:,}",
                    f"{whole:.2f}",
                    f"{rest:.2f}",
                ]
                print("|", " | ".join([*cells, f"{side**2 / 1e6 / rest:.1f}", f"{peak} MB"]), "|", flush=True)


if __name__ == "__main__":
    main()

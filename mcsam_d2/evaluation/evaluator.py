"""The evaluator that training, `--eval-only` and `mcsam evaluate` share, and the loop that feeds it."""

import logging
import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.evaluation import DatasetEvaluator, inference_context, inference_on_dataset
from detectron2.structures import Instances
from detectron2.utils import comm
from torch import nn

from mcsam_d2.data.catalog import Dataset
from mcsam_d2.errors import some
from mcsam_d2.evaluation.protocols import Protocol, protocol_for
from mcsam_d2.evaluation.report import RESULTS_NAME
from mcsam_d2.evaluation.results import write_results
from mcsam_d2.evaluation.scenes import score_on_scene
from mcsam_d2.evaluation.scoring import Scores, score
from mcsam_d2.evaluation.tables import Objects, Row
from mcsam_d2.files import replacing
from mcsam_d2.imagery.read import read_record
from mcsam_d2.imagery.settings import PixelSettings
from mcsam_d2.inference.predictor import Predictor
from mcsam_d2.labels.shapes import from_patch, to_rle
from mcsam_d2.modeling.masks import BoxedMasks

logger = logging.getLogger(__name__)

_READ_AHEAD = 3


class Evaluator(DatasetEvaluator):
    """Scores any Detectron2 model whose masks lie inside their boxes. `class_names` are the model's.

    Classes are matched by name, and the results in `output_dir` carry the data set's own ids.
    """

    def __init__(
        self,
        dataset: Dataset,
        class_names: Sequence[str],
        protocol: Protocol | None = None,
        output_dir: Path | None = None,
    ) -> None:
        self._dataset, self._protocol, self._folder = dataset, protocol or protocol_for(dataset), output_dir
        self._images = {record["image_id"]: index for index, record in enumerate(dataset.records)}
        kinds = {name: kind for kind, name in enumerate(dataset.class_names)}
        self._kinds = [kinds.get(name) for name in class_names]
        if unlabelled := [name for name in class_names if name not in kinds]:
            logger.info("%s has no class %s, so those detections are left out.", dataset.name, some(unlabelled))
        self.reset()

    def reset(self) -> None:
        self._rows: list[Row] = []
        self.scores: Scores | None = None  # In the main process, after `evaluate`.

    def process(self, inputs: list[dict], outputs: list[dict]) -> None:
        for item, output in zip(inputs, outputs, strict=True):
            self._rows += self._detections(self._images[item["image_id"]], output["instances"])

    def evaluate(self) -> dict[str, dict[str, float]]:
        """AP from 0 to 100, under "segm" and "bbox". Only the main process gets it."""
        shares = comm.gather(self._rows)
        if not comm.is_main_process():
            return {}
        found = Objects.from_rows(sorted((row for rows in shares for row in rows), key=lambda row: row.image))
        if self._folder:
            self._folder.mkdir(parents=True, exist_ok=True)
            with replacing(self._folder / RESULTS_NAME) as file:
                write_results(found, self._dataset, file)
        self.scores = score(self._dataset, found, self._protocol)
        return self.scores.aps

    def _detections(self, image: int, instances: Instances) -> Iterator[Row]:
        columns = (instances.pred_classes, instances.scores, instances.pred_boxes.tensor)
        for index, (own, confidence, box) in enumerate(zip(*(column.tolist() for column in columns), strict=True)):
            if (kind := self._kinds[own]) is not None:
                rle = _encode(instances, index, box) if instances.has("pred_masks") else None
                yield Row(image, kind, [*box[:2], box[2] - box[0], box[3] - box[1]], rle, confidence)


def _encode(instances: Instances, index: int, box_xyxy: list[float]) -> dict:
    masks, (height, width) = instances.pred_masks, instances.image_size
    if isinstance(masks, BoxedMasks):
        patch, (x0, y0) = masks.crops[index] > 0, masks.boxes_xyxy[index, :2].tolist()
    else:
        x0, y0 = (max(math.floor(value), 0) for value in box_xyxy[:2])
        x1, y1 = (max(math.ceil(value), 0) for value in box_xyxy[2:])
        patch = masks[index, y0:y1, x0:x1].cpu().numpy()
    return to_rle(from_patch(patch, x0, y0, height, width), height, width)


@dataclass
class _Batches:
    """Batches of one image. Threads read the next ones while the model runs."""

    records: list[dict]
    settings: PixelSettings

    def __len__(self) -> int:
        return len(self.records)

    def __iter__(self) -> Iterator[list[dict]]:
        with ThreadPoolExecutor(_READ_AHEAD) as pool:
            pending: deque[Future] = deque()
            for record in self.records:
                pending.append(pool.submit(self._read, record))
                if len(pending) > _READ_AHEAD:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def _read(self, record: dict) -> list[dict]:
        image = torch.from_numpy(read_record(record, self.settings)).permute(2, 0, 1)
        return [{"image": image, "boxed_masks": True, **{key: record[key] for key in ("image_id", "height", "width")}}]


def score_model(model: nn.Module, dataset: Dataset, cfg: CfgNode, folder: Path | None) -> Scores | None:
    """Each process runs its share of the images, and only the main one gets the scores."""
    protocol = protocol_for(dataset, cfg.TEST.PROTOCOL, cfg.TEST.DETECTIONS_PER_IMAGE)
    if dataset.survey:
        with inference_context(model):
            predictor = Predictor(model, cfg, cfg.TEST.SCORE_THRESHOLD)
            return score_on_scene(predictor, dataset, protocol, folder) if comm.is_main_process() else None
    evaluator = Evaluator(dataset, cfg.MODEL.CLASS_NAMES, protocol, folder)
    share = dataset.records[comm.get_rank() :: comm.get_world_size()]
    inference_on_dataset(model, _Batches(share, PixelSettings.from_config(cfg)), evaluator)
    return evaluator.scores

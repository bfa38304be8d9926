"""Score a run's model on its test sets."""

import logging
import math
import re
from pathlib import Path

from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils.events import EventStorage

from mcsam_d2.config import has_masks
from mcsam_d2.engine.run import Run
from mcsam_d2.evaluation.evaluator import score_model
from mcsam_d2.evaluation.report import write_report
from mcsam_d2.evaluation.scoring import Scores
from mcsam_d2.evaluation.summary import summary
from mcsam_d2.imagery.settings import PixelSettings
from mcsam_d2.inference.model_file import BEST_NAME, ModelFile, save_model
from mcsam_d2.modeling.sbfpn.gates import gate_table, take_gate_use

logger = logging.getLogger(__name__)

_PICTURES = 12


def validate(run: Run, storage: EventStorage) -> list[Scores]:
    """Log the scores and leave a report for each test set. Only the main process gets them."""
    results = []
    for dataset in run.test_sets:
        folder = report_folder(run.cfg.OUTPUT_DIR, dataset.name)
        take_gate_use(run.model)
        scores = score_model(run.model, dataset, run.cfg, folder)
        use = take_gate_use(run.model)
        if scores is None:
            continue
        logger.info("%s", summary(scores))
        if use:
            logger.info("%s", gate_table(use))
        write_report(scores, folder, PixelSettings.from_config(run.cfg), _PICTURES)
        logger.info("The predictions, a plot and pictures of mistakes are in %s", folder)
        for key, value in flatten_results_dict({dataset.name: scores.aps} if run.test_sets[1:] else scores.aps).items():
            if math.isfinite(value):  # A size or class without objects has no score, and JSON has no NaN.
                storage.put_scalar(key, value, smoothing_hint=False)
        results.append(scores)
    return results


def keep_if_best(run: Run, scores: Scores) -> None:
    """The score is in the model's own file, so the two cannot disagree, whenever a run is killed."""
    path, ap = Path(run.cfg.OUTPUT_DIR, BEST_NAME), scores.aps["segm" if has_masks(run.cfg) else "bbox"]["AP"]
    best = ModelFile.read(path).score if path.exists() else None
    if ap > (-1 if best is None else best):
        save_model(run.model, run.cfg, path, score=ap, threshold=suggested_threshold(scores))
        logger.info("AP %.1f is the best so far. That model is %s", ap, path)


def report_folder(output_dir: str, dataset_name: str) -> Path:
    return Path(output_dir, "inference", re.sub(r"[^\w-]+", "_", dataset_name.removesuffix(".json"))[-100:])


def suggested_threshold(scores: Scores) -> float | None:
    """That of the best F1. None if no detection was right."""
    best = scores.curve().best_threshold()
    return None if math.isnan(best) else best

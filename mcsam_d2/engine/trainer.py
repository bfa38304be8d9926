"""The training loop, with Detectron2's event writers."""

import logging
import math
import time
from contextlib import ExitStack
from pathlib import Path

import torch
from detectron2.utils import comm
from detectron2.utils.events import CommonMetricPrinter, EventStorage, EventWriter, JSONWriter, TensorboardXWriter

from mcsam_d2.data.loader import batches
from mcsam_d2.engine.checkpoints import save_checkpoint
from mcsam_d2.engine.optimizer import build_optimizer, set_rate
from mcsam_d2.engine.run import Run
from mcsam_d2.engine.schedule import Schedule
from mcsam_d2.engine.step import take_step
from mcsam_d2.engine.validate import suggested_threshold, validate
from mcsam_d2.errors import InputError, some
from mcsam_d2.evaluation.scoring import Scores
from mcsam_d2.inference.model_file import FILE_NAME, save_model, store_threshold
from mcsam_d2.modeling.precision import uses_bf16
from mcsam_d2.modeling.sbfpn.gates import take_gate_use

logger = logging.getLogger(__name__)

_MOST_SKIPPED = 5  # Steps in a row.
_REPORT_S = 20


def train(run: Run) -> list[Scores]:
    """Train to the end of the schedule, save the model, and evaluate it. The first test set gives its threshold."""
    cfg, model = run.cfg, run.model.train()
    optimizer, first, seconds = build_optimizer(model, cfg), 0, 0.0
    if run.resumed:
        optimizer.load_state_dict(run.resumed.training["optimizer"])
        first, seconds = run.resumed.training["iteration"] + 1, run.resumed.training.get("seconds", 0.0)
    _introduce(run, first)
    data = batches(cfg, run.records, first)
    skipped: list[str] = []
    reported = -math.inf
    with ExitStack() as stack, EventStorage(first) as storage:
        writers = _writers(run, stack)
        schedule = Schedule(cfg, first, seconds)
        while not schedule.finished:
            storage.iter = step = schedule.step
            start, rate = time.monotonic(), schedule.rate()
            batch = next(data)
            loaded = time.monotonic()
            torch.manual_seed(hash((cfg.SEED, step, comm.get_rank())))  # So that a resumed run draws the same numbers.
            set_rate(optimizer, cfg, rate)
            losses = take_step(model, optimizer, batch, cfg)
            if math.isfinite(losses["total_loss"]):
                skipped = []
                storage.put_scalars(**losses, time=time.monotonic() - start, data_time=loaded - start)
                storage.put_scalar("lr", rate, smoothing_hint=False)
            else:
                skipped.append(some(name for item in batch for name in item["file_names"]))
                _report_skip(step, skipped)
            schedule.advance()
            if (schedule.finished or _is_due(step, cfg.SOLVER.CHECKPOINT_PERIOD)) and comm.is_main_process():
                save_checkpoint(model, optimizer, cfg, schedule)
            scored = _is_due(step, cfg.TEST.EVAL_PERIOD) and not schedule.finished
            if scored:
                validate(run, storage)
            if scored or schedule.finished or time.monotonic() - reported > _REPORT_S:
                reported = time.monotonic()
                for name, use in take_gate_use(model).items():
                    storage.put_scalar(f"gates/{name}", use.mean, smoothing_hint=False)
                for writer in writers:
                    writer.write()
        if comm.is_main_process():
            save_model(model, cfg, Path(cfg.OUTPUT_DIR, FILE_NAME))
        length = f"{schedule.step} steps in {schedule.seconds / 60:.1f} minutes"
        logger.info("Trained for %s. The model is %s", length, Path(cfg.OUTPUT_DIR, FILE_NAME))
        storage.iter = schedule.step
        # As in Detectron2, the last line of metrics.json holds the final losses beside the scores.
        for name, (value, _) in list(storage.latest_with_smoothing_hint().items()):
            if "loss" in name:
                storage.put_scalar(name, value)
        storage.put_scalars(training_seconds=schedule.seconds, trained_parameters=_trained(run), smoothing_hint=False)
        scores = validate(run, storage)
        for writer in writers:
            writer.write()
    if scores and (threshold := suggested_threshold(scores[0])) is not None:
        store_threshold(Path(cfg.OUTPUT_DIR, FILE_NAME), threshold)
        logger.info("The model now holds the threshold %g, which gave the best F1.", threshold)
    return scores


def evaluate_only(run: Run) -> None:
    with EventStorage() as storage:
        validate(run, storage)
        if comm.is_main_process():
            writer = JSONWriter(str(Path(run.cfg.OUTPUT_DIR, "metrics.json")))
            writer.write()
            writer.close()


def _is_due(step: int, period: int) -> bool:
    return period > 0 and (step + 1) % period == 0


def _writers(run: Run, stack: ExitStack) -> list[EventWriter]:
    if not comm.is_main_process():
        return []
    folder = run.cfg.OUTPUT_DIR
    writers = [
        CommonMetricPrinter(None if run.cfg.SOLVER.MINUTES else run.cfg.SOLVER.MAX_ITER),
        JSONWriter(str(Path(folder, "metrics.json"))),
        TensorboardXWriter(folder),
    ]
    for writer in writers:
        stack.callback(writer.close)
    return writers


def _report_skip(step: int, skipped: list[str]) -> None:
    if len(skipped) >= _MOST_SKIPPED:
        raise InputError(
            f"The loss was not finite in {len(skipped)} steps in a row, last on {skipped[-1]}. Saved checkpoints are "
            "sound. Check those images, or lower SOLVER.BASE_LR."
        )
    logger.warning("Skipped step %d, whose loss or gradient was not finite, on %s.", step, skipped[-1])


def _trained(run: Run) -> int:
    return sum(parameter.numel() for parameter in run.model.parameters() if parameter.requires_grad)


def _introduce(run: Run, first: int) -> None:
    cfg = run.cfg
    size = f"{cfg.INPUT.IMAGE_SIZE} px" if cfg.INPUT.IMAGE_SIZE else f"scale {cfg.INPUT.SCALE}"
    precision = "bf16" if uses_bf16(cfg.MODEL.PRECISION, cfg.MODEL.DEVICE) else "fp32"
    end = f"minute {cfg.SOLVER.MINUTES:g}" if cfg.SOLVER.MINUTES else f"step {cfg.SOLVER.MAX_ITER}"
    logger.info(
        f"Training {_trained(run) / 1e6:.1f} M parameters on {cfg.MODEL.DEVICE} in {precision}, "
        f"from step {first} to {end}, with {cfg.SOLVER.IMS_PER_BATCH} images a step at {size}. "
        f"Classes: {some(cfg.MODEL.CLASS_NAMES, 12)}"
    )

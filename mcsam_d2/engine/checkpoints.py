"""Checkpoints: the model file's content, the optimizer and the step. Detectron2's own loader reads them too."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import nn

from mcsam_d2.engine.schedule import Schedule
from mcsam_d2.files import replacing
from mcsam_d2.inference.model_file import header, own_tensors

_FINAL = "model_final.pth"
_NUMBERED = "model_" + "[0-9]" * 7 + ".pth"
_KEPT = 3


def save_checkpoint(model: nn.Module, cfg: CfgNode, schedule: Schedule, state: Mapping[str, Any]) -> None:
    """`state` is what else the run needs to go on, as tensors and builtins."""
    folder, step = Path(cfg.OUTPUT_DIR), schedule.step - 1
    place = {"iteration": step, "seconds": schedule.seconds, "seed": cfg.SEED, "recipe": recipe(cfg)}
    content = io.BytesIO()  # Writing to a file, torch would hide a full disk behind an error of its own.
    torch.save({"model": own_tensors(model), **place, **state, **header(model, cfg)}, content)
    with replacing(folder / (_FINAL if schedule.finished else f"model_{step:07d}.pth")) as file:
        file.write(content.getbuffer())
    thin_out(folder, _KEPT)


def thin_out(folder: Path, kept: int) -> None:
    """Delete all but the newest numbered checkpoints."""
    for old in sorted(folder.glob(_NUMBERED), reverse=True)[kept:]:
        old.unlink()


def recipe(cfg: CfgNode) -> dict[str, object]:
    """What, beside the model's settings, must stay the same for the optimizer's state and the step to mean the same."""
    return {f"SOLVER.{key}": cfg.SOLVER[key] for key in ("OPTIMIZER", "IMS_PER_BATCH", "EMA_DECAY")}


def checkpoint_paths(folder: Path) -> list[Path]:
    """The newest numbered checkpoint and the final one. Either can be the later, as a finished run can be extended."""
    return [*sorted(folder.glob(_NUMBERED))[-1:], *folder.glob(_FINAL)]

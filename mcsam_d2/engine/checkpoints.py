"""Checkpoints: the model file's content, the optimizer and the step. Detectron2's own loader reads them too."""

from pathlib import Path

import torch
from detectron2.config import CfgNode
from torch import nn

from mcsam_d2.engine.schedule import Schedule
from mcsam_d2.files import replacing
from mcsam_d2.inference.model_file import header, own_tensors

_FINAL = "model_final.pth"
_NUMBERED = "model_" + "[0-9]" * 7 + ".pth"
_KEPT = 3


def save_checkpoint(model: nn.Module, optimizer: torch.optim.Optimizer, cfg: CfgNode, schedule: Schedule) -> None:
    folder, step = Path(cfg.OUTPUT_DIR), schedule.step - 1
    state = {"model": own_tensors(model), "optimizer": optimizer.state_dict(), "iteration": step, "seed": cfg.SEED}
    state |= {"recipe": recipe(cfg), "seconds": schedule.seconds}
    with replacing(folder / (_FINAL if schedule.finished else f"model_{step:07d}.pth")) as file:
        torch.save({**state, **header(model, cfg)}, file)
    thin_out(folder, _KEPT)


def thin_out(folder: Path, kept: int) -> None:
    """Delete all but the newest numbered checkpoints."""
    for old in sorted(folder.glob(_NUMBERED), reverse=True)[kept:]:
        old.unlink()


def recipe(cfg: CfgNode) -> dict[str, object]:
    """What, beside the model's settings, must stay the same for the optimizer's state and the step to mean the same."""
    return {f"SOLVER.{key}": cfg.SOLVER[key] for key in ("OPTIMIZER", "IMS_PER_BATCH")}


def checkpoint_paths(folder: Path) -> list[Path]:
    """The newest numbered checkpoint and the final one. Either can be the later, as a finished run can be extended."""
    return [*sorted(folder.glob(_NUMBERED))[-1:], *folder.glob(_FINAL)]

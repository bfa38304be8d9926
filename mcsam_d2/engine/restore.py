"""From MODEL, as the commands take it, to a config and a model that is ready to predict."""

from collections.abc import Sequence
from pathlib import Path

from detectron2.config import CfgNode
from torch import nn

from mcsam_d2.config import object_limit
from mcsam_d2.data.catalog import Dataset
from mcsam_d2.data.checks import check_dataset
from mcsam_d2.engine.locate import find_config, find_model
from mcsam_d2.engine.run import check_sizes, restore_model
from mcsam_d2.engine.settings import load_config
from mcsam_d2.imagery.settings import PixelSettings
from mcsam_d2.inference.model_file import ModelFile
from mcsam_d2.inference.predictor import Predictor


def restore(model: str | Path, pairs: Sequence[str] = ()) -> tuple[CfgNode, nn.Module]:
    """`model` is what `find_model` takes. KEY VALUE `pairs` go before its settings."""
    cfg, stored = _read(model, pairs)
    return cfg, restore_model(cfg, stored).eval()


def restore_predictor(model: str | Path, pairs: Sequence[str] = ()) -> Predictor:
    cfg, stored = _read(model, pairs)
    return Predictor(restore_model(cfg, stored), cfg, stored.threshold if stored else None)


def check_scoring(dataset: Dataset, cfg: CfgNode) -> None:
    """Refuse data that the restored model cannot be scored on."""
    check_sizes(dataset, cfg)
    check_dataset(dataset, cfg.MODEL.CLASS_NAMES, object_limit(cfg), PixelSettings.from_config(cfg))


def _read(model: str | Path, pairs: Sequence[str]) -> tuple[CfgNode, ModelFile | None]:
    # Absolute, as a Path drops the "./" that tells a folder from a shipped name.
    file = find_model(model if isinstance(model, str) else str(model.expanduser().absolute()))
    return load_config(find_config("base"), ["MODEL.WEIGHTS", str(file.absolute()), *pairs])

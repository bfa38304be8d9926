"""Instance segmentation of aerial, satellite and radar imagery, on Detectron2."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from detectron2.config import CfgNode

__all__ = ["add_mcsam_config"]


def add_mcsam_config(cfg: "CfgNode") -> None:
    """Add this package's keys to a Detectron2 config, and register its builders and data sets."""
    # Imported here so that `import mcsam_d2` loads nothing heavy.
    import mcsam_d2.data.builtin
    import mcsam_d2.modeling.mask2former.meta_arch
    import mcsam_d2.modeling.sam.backbone  # noqa: F401
    from mcsam_d2.config import add_keys

    add_keys(cfg)

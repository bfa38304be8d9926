"""Low-level operators that the model is built from."""

from .deform_attn import ms_deform_attn

__all__ = ["ms_deform_attn"]

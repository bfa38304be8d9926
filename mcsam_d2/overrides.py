"""The options that the commands and `load` share, as KEY VALUE pairs."""

from collections.abc import Sequence

from mcsam_d2.errors import InputError


def pixel_pairs(
    *, scale: float | None, bands: Sequence[int] | None, decibels: bool | None, nodata: float | Sequence[float] | None
) -> list[str]:
    """None leaves a setting as it is."""
    values: dict[str, object] = {"INPUT.BANDS": bands, "INPUT.DECIBELS": decibels, "INPUT.NODATA": nodata}
    if scale is not None:
        if not 0 < scale <= 16:
            raise InputError(f"The scale is {scale}. Use a factor above 0 and up to 16, such as 0.5 or 2.")
        values |= {"INPUT.SCALE": scale, "INPUT.IMAGE_SIZE": 0, "INPUT.GROUND_RESOLUTION": ()}
    return [text for key, value in values.items() if value is not None for text in (key, str(value))]

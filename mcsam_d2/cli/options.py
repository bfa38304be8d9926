"""Flags that several commands share."""

import argparse
import os
from pathlib import Path

from mcsam_d2.overrides import pixel_pairs


def add_pixel_arguments(parser: argparse.ArgumentParser, description: str, scale: bool = True) -> None:
    group = parser.add_argument_group("reading the images", description)
    if scale:
        group.add_argument("--scale", type=float, metavar="FACTOR", help="resize them by this for the model")
    group.add_argument("--bands", type=band_list, metavar="R,G,B", help="one band or three, from 1")
    group.add_argument(
        "--decibels", action=argparse.BooleanOptionalAction, help="stretch the logarithm, as suits radar"
    )
    group.add_argument("--nodata", type=float, action="append", metavar="VALUE", help="a value that means no data")


def add_division_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--images", default="", metavar="DIR", help="where they are not found beside the labels")
    parser.add_argument("--val", metavar="DATA", help="default: the data's own val split, else a part of DATA")
    parser.add_argument("--val-images", metavar="DIR", help="its images; default: as --images")


def val_images_of(args: argparse.Namespace) -> str:
    return args.images if args.val_images is None else args.val_images


def add_opts_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--opts", nargs="+", default=[], metavar="KEY VALUE", help="settings, such as MODEL.SAM.WEIGHTS FILE"
    )


def band_list(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(",")))


def pixel_pairs_of(args: argparse.Namespace) -> list[str]:
    return pixel_pairs(scale=args.scale, bands=args.bands, decibels=args.decibels, nodata=args.nodata)


def user_path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111, pathlib raises for an unknown user.

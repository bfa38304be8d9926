"""`mcsam train`: learn a task from labelled images, with no config."""

import argparse
import logging
from pathlib import Path

from mcsam_d2 import models
from mcsam_d2.cli.common import log_to
from mcsam_d2.cli.options import (
    add_division_arguments,
    add_pixel_arguments,
    data_of,
    pixel_pairs_of,
    val_images_of,
    val_of,
)
from mcsam_d2.errors import InputError
from mcsam_d2.files import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DATA --output DIR [options] [KEY VALUE ...]"
    parser.add_argument(
        "data", metavar="DATA", help="a data set's folder, a COCO JSON file, a registered name or a raster"
    )
    parser.add_argument("--output", required=True, type=user_path, metavar="DIR", help="gets the model and its report")
    add_division_arguments(parser)
    parser.add_argument(
        "--config", metavar="NAME", help="a shipped config or a file; default: fast, or what suits --from"
    )
    parser.add_argument(
        "--from", dest="start", metavar="MODEL", help=f"fine-tune {', '.join(models.NAMES)} or a model of your own"
    )
    parser.add_argument(
        "--minutes", type=float, metavar="N", help="train for this long; start-up and the final scoring come on top"
    )
    parser.add_argument("--resume", action="store_true", help="continue the run in DIR, with its choices and split")
    add_pixel_arguments(parser, "The model stores these. By default the objects' sizes decide the scale.")
    # With nargs="*", argparse before Python 3.12.7 would refuse pairs that follow a flag.
    help_text = "optional settings, which go before every choice"
    parser.add_argument("pairs", nargs="+", default=[], metavar="KEY VALUE", help=help_text).required = False


def run(args: argparse.Namespace) -> None:
    pairs, data, val = _pairs(args), data_of(args, args.data), val_of(args, args.data)

    from mcsam_d2.data.holdout_file import save_held_out
    from mcsam_d2.data.surveys.ground import save_ground
    from mcsam_d2.engine.briefing import choices_text, outcome_text
    from mcsam_d2.engine.examples import draw_examples
    from mcsam_d2.engine.folder import holding
    from mcsam_d2.engine.plan import TAUGHT_FILE, Request, plan_training
    from mcsam_d2.engine.run import LOG_NAME, save_config
    from mcsam_d2.engine.trainer import train
    from mcsam_d2.engine.validate import suggested_threshold
    from mcsam_d2.imagery.settings import PixelSettings
    from mcsam_d2.inference.threshold import or_default

    folder, val_images = args.output, val_images_of(args)
    request = Request(data, folder, args.images, val, val_images, args.config, args.start, args.resume, pairs)
    prepared = plan_training(request)
    with holding(prepared):
        log_to(logging.FileHandler(folder / LOG_NAME, encoding="utf-8"))
        if prepared.cfg.DATASETS.HELD_OUT and not prepared.resumed:
            save_held_out(prepared.test_sets[0], Path(prepared.cfg.DATASETS.HELD_OUT))
        if survey := prepared.train_sets[0].survey:
            save_ground(survey, folder / TAUGHT_FILE)
        save_config(prepared.cfg)
        print(choices_text(prepared), flush=True)
        for scores in train(prepared)[:1]:
            threshold = or_default(suggested_threshold(scores))
            draw_examples(scores, threshold, PixelSettings.from_config(prepared.cfg), folder / "pictures")
            print("\n" + outcome_text(prepared, scores, folder, folder / "pictures"))


def _pairs(args: argparse.Namespace) -> list[str]:
    if len(args.pairs) % 2:
        raise InputError(f"Cannot use {' '.join(args.pairs)}. Give one DATA, and settings as KEY VALUE pairs.")
    if args.minutes is not None and not 0 < args.minutes <= 1e6:
        raise InputError(f"--minutes is {args.minutes:g}. Use a positive number, such as 60.")
    minutes = ["SOLVER.MINUTES", str(args.minutes)] if args.minutes else []
    return [*pixel_pairs_of(args), *minutes, *args.pairs]

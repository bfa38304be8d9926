"""`mcsam sweep`: train a list of configs over several seeds, and print a table of their scores."""

import argparse
import logging
import math
import multiprocessing
import signal
import statistics
import sys
from typing import TYPE_CHECKING, Any

from mcsam_d2.cli.common import add_json_argument, reporting
from mcsam_d2.cli.options import add_opts_argument
from mcsam_d2.errors import InputError, some
from mcsam_d2.files import user_path
from mcsam_d2.processes import end_with_parent

if TYPE_CHECKING:
    from mcsam_d2.engine.sweep import Trial

logger = logging.getLogger(__name__)

_SCORES = {"mask_ap": "segm/AP", "box_ap": "bbox/AP"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s LIST... --output DIR [options]"
    parser.add_argument("lists", nargs="+", metavar="LIST", help="lists or configs: files, or shipped names")
    parser.add_argument("--output", required=True, type=user_path, metavar="DIR", help="run it again to continue")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], metavar="SEED", help="default: 0 1 2")
    parser.add_argument("--num-gpus", type=int, default=1, metavar="N", help="for each run")
    parser.add_argument("--table-only", action="store_true", help="train nothing; show the runs that have ended")
    add_json_argument(parser)
    add_opts_argument(parser)


def run(args: argparse.Namespace) -> None:
    if min(args.seeds) < 0:
        raise InputError(f"--seeds has {min(args.seeds)}. Use numbers from 0.")
    if len(args.opts) % 2:
        raise InputError(f"Cannot use --opts {' '.join(args.opts)}. Give settings as KEY VALUE pairs.")
    with reporting(args.json) as report:
        from mcsam_d2.engine.checkpoints import thin_out
        from mcsam_d2.engine.sweep import check_data, plan_sweep

        trials = plan_sweep(args.lists, args.seeds, args.opts, args.output)
        waiting = [] if args.table_only else [trial for trial in trials if trial.final_metrics() is None]
        check_data(waiting)
        for number, trial in enumerate(waiting, 1):
            logger.info("Run %d of %d: %s, seed %d", number, len(waiting), trial.label, trial.seed)
            trial.begin()
            _train_apart(["--num-gpus", str(args.num_gpus), *trial.arguments])
            if trial.final_metrics():
                thin_out(trial.folder, kept=0)
        labels = dict.fromkeys(trial.label for trial in trials)
        rows = [_summary(label, [trial for trial in trials if trial.label == label]) for label in labels]
        report({"rows": rows}, _table(rows))
    if failed := [trial.folder for trial in waiting if trial.final_metrics() is None]:
        raise InputError(
            f"These runs failed, with the messages above: {some(failed)}. The same command tries them again."
        )


def _train_apart(arguments: list[str]) -> None:
    """In a process of its own, so that a run that fails or leaks memory costs no other. It ends when this one does."""
    process = multiprocessing.get_context("spawn").Process(target=_train, args=(arguments,))
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    process.start()
    try:
        process.join()
    finally:
        process.terminate()
        process.join()
        signal.signal(signal.SIGTERM, handler)


def _train(arguments: list[str]) -> None:
    end_with_parent()
    from mcsam_d2.cli import train_net

    train_net.main(arguments)


def _summary(label: str, trials: list["Trial"]) -> dict[str, Any]:
    ended = {trial.seed: metrics for trial in trials if (metrics := trial.final_metrics())}

    def figure(key: str) -> dict[str, Any]:
        values = [metrics[key] for metrics in ended.values() if key in metrics]
        mean = statistics.fmean(values) if values else math.nan
        return {"mean": mean, "deviation": statistics.stdev(values) if values[1:] else math.nan, "values": values}

    return {
        "label": label,
        "seeds": list(ended),
        **{name: figure(key) for name, key in _SCORES.items()},
        **{key: figure(key)["mean"] for key in ("trained_parameters", "training_seconds")},
    }


def _table(rows: list[dict[str, Any]]) -> str:
    from tabulate import tabulate

    def shown(value: float, form: str) -> str:
        return "" if math.isnan(value) else form.format(value)

    cells = [
        (
            row["label"],
            len(row["seeds"]),
            *(shown(row[name]["mean"], "{:.1f}") + shown(row[name]["deviation"], " +/- {:.1f}") for name in _SCORES),
            shown(row["trained_parameters"] / 1e6, "{:.2f} M"),
            shown(row["training_seconds"] / 60, "{:.1f}"),
        )
        for row in rows
    ]
    headings = ("", "Seeds", "Mask AP", "Box AP", "Trained parameters", "Minutes a run")
    return tabulate(cells, headings, disable_numparse=True)

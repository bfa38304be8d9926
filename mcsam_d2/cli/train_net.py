"""`train_net.py`: train, resume or evaluate from a config, with Detectron2's flags."""

import argparse
import logging
import sys
from pathlib import Path

import torch
from detectron2.engine import default_argument_parser, launch
from detectron2.utils import comm

from mcsam_d2.cli.common import command, log_to
from mcsam_d2.engine.run import LOG_NAME, prepare_evaluation, prepare_training, save_config
from mcsam_d2.engine.settings import load_config
from mcsam_d2.engine.trainer import evaluate_only, train
from mcsam_d2.errors import InputError


def main(arguments: list[str] | None = None) -> None:
    args = default_argument_parser().parse_args(arguments)
    try:
        launch(
            _work,
            num_gpus_per_machine=max(1, min(args.num_gpus, torch.cuda.device_count())),
            num_machines=args.num_machines if torch.cuda.is_available() else 1,
            machine_rank=args.machine_rank,
            dist_url=args.dist_url,
            args=(args,),
        )
    except torch.multiprocessing.ProcessExitedException as error:  # The process has printed its own message.
        sys.exit(f"Stopped: {error}")


def _work(args: argparse.Namespace) -> None:
    with command():
        if max(args.num_gpus, 1) * args.num_machines > comm.get_world_size():
            raise InputError(f"This machine has {torch.cuda.device_count()} GPUs. Lower --num-gpus and --num-machines.")
        if not comm.is_main_process():
            logging.disable(logging.INFO)
        cfg, stored = load_config(args.config_file, args.opts, trained=args.eval_only)
        run = prepare_evaluation(cfg, stored) if args.eval_only else prepare_training(cfg, stored, args.resume)
        folder = Path(cfg.OUTPUT_DIR)
        folder.mkdir(parents=True, exist_ok=True)
        if comm.is_main_process():
            log_to(logging.FileHandler(folder / LOG_NAME, encoding="utf-8"))
        if args.eval_only:
            evaluate_only(run)
            return
        if comm.is_main_process():
            save_config(cfg)
        train(run)

"""From data sets to the batches of a run."""

import os
import pickle
import signal
import statistics
import sys
import threading
from collections.abc import Iterator

from detectron2.config import CfgNode
from detectron2.utils import comm
from torch.utils.data import DataLoader

from mcsam_d2.data.catalog import Dataset, box_xywh, objects
from mcsam_d2.data.samples import Crops, WholeImages
from mcsam_d2.processes import end_with_parent

_SCALES = (0.125, 4.0)


def training_records(datasets: list[Dataset], class_names: list[str]) -> list[dict]:
    """All records, with their classes numbered as the model's. Images without objects stay."""
    index_of = {name: index for index, name in enumerate(class_names)}

    def renumbered(annotations: list[dict], names: list[str]) -> list[dict]:
        # Only a crowd region can be of a class that the model lacks, and its class is never read.
        return [
            {**annotation, "category_id": index_of.get(names[annotation["category_id"]])} for annotation in annotations
        ]

    return [
        record | {key: renumbered(record.get(key, []), dataset.class_names) for key in ("annotations", "neighbours")}
        for dataset in datasets
        for record in dataset.records
    ]


def scale_for(records: list[dict], object_px: int) -> float:
    """The factor that gives the median object a longer side of `object_px`."""
    median = statistics.median(max(box_xywh(a)[2:]) for record in records for a in objects(record))
    return round(min(max(object_px / max(median, 1), _SCALES[0]), _SCALES[1]), 2)


def outlive_stop_requests(_: int) -> None:
    """A scheduler signals every process of a job. A worker that died of it would fail the step that is to be saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    end_with_parent()

    def obey_parent() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=obey_parent, daemon=True).start()


def batches(cfg: CfgNode, records: list[dict], first_step: int) -> Iterator[list[dict]]:
    """This process's share of each step's samples, from `first_step` to the end of the run."""
    size = cfg.SOLVER.IMS_PER_BATCH
    end = sys.maxsize if cfg.SOLVER.MINUTES else cfg.SOLVER.MAX_ITER * size
    numbers = range(first_step * size + comm.get_rank(), end, comm.get_world_size())
    loader = DataLoader(
        (Crops if cfg.INPUT.CROP_SIZE else WholeImages)(records, cfg),
        batch_size=size // comm.get_world_size(),
        sampler=numbers,
        # Tensors would cross from the workers one file descriptor each, and a batch of 64 exhausts the usual limit.
        collate_fn=pickle.dumps,
        # On a CPU, workers would only take cores from the model.
        num_workers=0 if cfg.MODEL.DEVICE == "cpu" else cfg.DATALOADER.NUM_WORKERS,
        worker_init_fn=outlive_stop_requests,
    )
    return map(pickle.loads, loader)

import math
import sys

import pytest
import torch
import torch.distributed as dist
from detectron2.modeling import build_model

from helpers import fix_sample_points, run_script, small_config, training_item
from mcsam_d2.engine.optimizer import build_optimizer, set_rate
from mcsam_d2.engine.schedule import Schedule
from mcsam_d2.engine.step import take_step

BOXES = [[(10, 12, 40, 30), (50, 50, 70, 90)], [], [(5, 5, 30, 50)], []]


def gradient(queries, sam_file, per_pass, images=slice(None)):
    cfg = small_config(
        queries, sam_file, MODEL__CLASS_NAMES="ship", SOLVER__IMS_PER_BATCH=4, MODEL__SAM__MONA__DROPOUT=0
    )
    cfg.SOLVER.IMS_PER_PASS, cfg.SOLVER.CLIP_GRADIENTS.ENABLED = per_pass, False
    torch.manual_seed(0)
    model = build_model(cfg)
    batch = [training_item(boxes, seed=seed) for seed, boxes in enumerate(BOXES)][images]
    with pytest.MonkeyPatch.context() as patch:
        fix_sample_points(patch)
        losses = take_step(model, build_optimizer(model, cfg), batch, cfg)
    return losses["total_loss"], torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


def assert_same(found, expected):
    assert found[0] == pytest.approx(expected[0], rel=1e-4)
    assert (found[1] - expected[1]).norm() < 1e-2 * expected[1].norm()


@pytest.mark.parametrize("queries", ["learned", "proposed"])
def test_accumulation_equals_one_large_batch(queries, sam_file):
    assert_same(gradient(queries, sam_file, 3), gradient(queries, sam_file, 4))


def one_of_two(rank, sam_file, folder):
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    torch.save(gradient("learned", sam_file, 1, slice(rank, None, 2)), folder / f"{rank}.pth")


def test_two_processes_equal_one_even_if_one_sees_no_object(sam_file, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import os, runpy, sys, torch
from pathlib import Path
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
sys.path[:0] = {sys.path!r}
torch.set_num_threads(1)
work = runpy.run_path({__file__!r})["one_of_two"]
torch.multiprocessing.start_processes(work, tuple(map(Path, sys.argv[1:])), 2, start_method="fork")
""")
    result = run_script(tmp_path / "script.py", sam_file, tmp_path)
    assert result.returncode == 0, result.stderr
    for rank in range(2):
        assert_same(torch.load(tmp_path / f"{rank}.pth"), gradient("learned", sam_file, 4))


def test_the_rate_warms_up_then_follows_a_cosine(sam_file):
    changes = {"SOLVER__MAX_ITER": 110, "SOLVER__WARMUP_FRACTION": 1 / 11, "SOLVER__ADAPTER_LR_FACTOR": 0.25}
    cfg = small_config("proposed", sam_file, MODEL__CLASS_NAMES="ship", SOLVER__BASE_LR=1, **changes)
    optimizer = build_optimizer(build_model(cfg), cfg)
    rates = [Schedule(cfg, step).rate() for step in (0, 9, 109, 60)]
    set_rate(optimizer, cfg, rates[-1])
    assert rates == pytest.approx([0.1, 1, (1 + math.cos(0.99 * math.pi)) / 2, 0.5])
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.5, 0.5, 0.125, 0.125])


def test_sgd_follows_its_stepped_rate(sam_file):
    options = {
        "OPTIMIZER": "sgd",
        "DECAY": "steps",
        "MAX_ITER": 9,
        "BASE_LR": 1,
        "WARMUP_FRACTION": 0,
        "WEIGHT_DECAY": 0,
    }
    cfg = small_config("rcnn", sam_file, **{f"SOLVER__{key}": value for key, value in options.items()})
    rates = [Schedule(cfg, step).rate() for step in range(9)]
    assert rates == pytest.approx([1] * 6 + [0.1, 0.1, 0.01])
    layer = torch.nn.Linear(1, 1)
    optimizer, start = build_optimizer(layer, cfg), layer.bias.item()
    for rate in rates[5:7]:
        set_rate(optimizer, cfg, rate)
        layer.bias.grad = torch.ones(1)
        optimizer.step()
    assert start - layer.bias.item() == pytest.approx(1 + 0.1 * 1.9)

"""Kill a tiny run at random moments, and compare it with an unbroken one, whose memory is watched. Not in make test."""

import argparse
import random
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from safetensors.torch import load_file

from helpers import CONFIGS, ROOT, save_sam, small_options
from mcsam_d2.engine.checkpoints import checkpoint_paths
from mcsam_d2.inference.model_file import ModelFile
from mcsam_d2.synthetic import write_dataset

PERIOD = 5


def saved_step(folder):
    """Every checkpoint has to load."""
    return max((ModelFile.read(file).training["iteration"] + 1 for file in folder.glob("model_*.pth")), default=0)


def newest(folder):
    """From the name alone, since a running process deletes old files."""
    return max((int(path.stem[6:]) + 1 for path in checkpoint_paths(folder) if path.stem[6:].isdigit()), default=0)


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, "The run ended by itself."
        time.sleep(0.001)


def kill_often(start, folder, kills, steps):
    """Every other kill aims at a save. Returns how many left one half written."""
    rng, torn = random.Random(0), 0
    for number, target in enumerate(sorted(rng.sample(range(PERIOD, steps - 20 * PERIOD), kills))):
        before, process = saved_step(folder), start(folder)
        wait_until(lambda: newest(folder) > max(target, before), process)  # noqa: B023
        if number % 2:
            wait_until(lambda: any(folder.glob(".model*.partial")), process)
        else:
            time.sleep(rng.uniform(0, 0.4))
        reached = newest(folder)
        process.kill()
        process.wait()
        torn += any(folder.glob(".model*.partial"))
        assert saved_step(folder) >= reached > before
    assert start(folder).wait() == 0
    return torn


def watch_memory(start, folder, steps):
    process, memory = start(folder), {}
    for step in (steps * share // 20 for share in (2, 5, 10, 15, 19)):
        while newest(folder) < step:
            assert process.poll() is None
            time.sleep(0.2)
        memory[step] = psutil.Process(process.pid).memory_info().rss // 10**6
    assert process.wait() == 0
    return memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()
    with TemporaryDirectory() as name:
        root = Path(name)
        changes = {"DATASETS__TRAIN": write_dataset(root, "ships", 40, 128), "DATASETS__TEST": ()}
        changes |= {"SOLVER__MAX_ITER": args.steps, "SOLVER__CHECKPOINT_PERIOD": PERIOD, "SOLVER__EMA_DECAY": 0.99}
        options = small_options("proposed", save_sam(root / "sam.pth"), **changes)

        def start(folder):
            command = [
                sys.executable,
                ROOT / "train_net.py",
                "--config-file",
                CONFIGS["proposed"],
                "--resume",
                *options,
            ]
            return subprocess.Popen([*command, "OUTPUT_DIR", folder], stderr=subprocess.DEVNULL)

        print("Memory in MB, by step:", watch_memory(start, root / "unbroken", args.steps), flush=True)
        torn = kill_often(start, root / "killed", args.kills, args.steps)
        one, other = (load_file(root / folder / "model.safetensors") for folder in ("unbroken", "killed"))
        same = all(one[key].equal(other[key]) for key in one)
        print(f"{args.kills} kills, {torn} of them inside a save. No checkpoint was lost. Equal weights: {same}")
        sys.exit(not same)


if __name__ == "__main__":
    main()

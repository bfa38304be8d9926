"""How far a run has come, in steps or minutes, and the rate that follows: a linear warm-up, then a decay."""

import math
import time

from detectron2.config import CfgNode
from detectron2.utils import comm

_STEP_SHARES = (2 / 3, 8 / 9)  # Those of Mask R-CNN's usual schedule.


class Schedule:
    """`step` is the one under way. `seconds` have gone into those before it, over all resumptions."""

    def __init__(self, cfg: CfgNode, step: int = 0, seconds: float = 0) -> None:
        self.options, self.step, self.seconds = cfg.SOLVER, step, seconds
        self._start = time.monotonic() - seconds

    @property
    def finished(self) -> bool:
        if self.options.MINUTES:
            return self.seconds >= 60 * self.options.MINUTES
        return self.step >= self.options.MAX_ITER

    def advance(self) -> None:
        self.step += 1
        self.seconds = comm.all_gather(time.monotonic() - self._start)[0]  # One clock, so all processes stop together.

    def rate(self) -> float:
        if self.options.MINUTES:
            length, at = 60 * self.options.MINUTES, self.seconds
            warmup, stride = self.options.WARMUP_FRACTION * length, at / max(self.step, 1)
        else:
            length, at = self.options.MAX_ITER, self.step
            warmup, stride = round(self.options.WARMUP_FRACTION * length), 1
        if at < warmup:
            return self.options.BASE_LR * min(1, (at + stride) / warmup)
        if self.options.DECAY == "steps":
            return self.options.BASE_LR / 10 ** sum(at >= share * length for share in _STEP_SHARES)
        return self.options.BASE_LR * (1 + math.cos(math.pi * (at - warmup) / (length - warmup))) / 2

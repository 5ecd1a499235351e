"""Times the ways to make a call, by the method of `waveattn bench`, and keeps the fastest."""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from .call import Call

# A variant this many times slower than the best so far gets only the least number of runs.
HOPELESS = 2.0

Run = Callable[[], Any]
Context = Callable[[], contextlib.AbstractContextManager[Any]]


def first_line(error: Exception) -> str:
    return (str(error).strip() or repr(error)).splitlines()[0][:160]


def expect_nvidia(call: Call) -> None:
    if not call.q.is_cuda or torch.version.hip:
        raise NotImplementedError("it needs an NVIDIA GPU")


class Stopwatch:
    """Times runs as waveattn does: on a GPU by events, with the cache flushed before each."""

    def __init__(self, device: Any) -> None:
        self.flush = None
        if device.type == "cuda":
            cache = getattr(torch.cuda.get_device_properties(device), "L2_cache_size", 0)
            self.flush = torch.empty(max(2 * cache, 256 << 20), dtype=torch.uint8, device=device)

    def times_us(self, run: Run, count: int) -> list[float]:
        if self.flush is None:
            return [self.wall_us(run) for _ in range(count)]
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        # A backlog keeps the GPU from waiting for Python between two events.
        for _ in range(2 * count):
            self.flush.zero_()
        for start, end in events:
            self.flush.zero_()
            start.record()
            run()
            end.record()
        torch.cuda.synchronize()
        return [1000 * start.elapsed_time(end) for start, end in events]

    @staticmethod
    def wall_us(run: Run) -> float:
        start = time.perf_counter()
        run()
        return 1e6 * (time.perf_counter() - start)

    def measure(self, run: Run, seconds: float, best_us: float) -> list[float]:
        estimate_us = max(min(self.times_us(run, 2)), 1.0)
        if estimate_us > HOPELESS * best_us:
            return self.times_us(run, 2)
        count = min(max(int(1e6 * seconds / estimate_us), 5), 200)
        self.times_us(run, count // 4)
        return self.times_us(run, count)


class Contest:
    """One workload's variants: the times of each that ran, and why each other one did not."""

    def __init__(self, stopwatch: Stopwatch, seconds: float) -> None:
        self.stopwatch, self.seconds = stopwatch, seconds
        self.times: dict[str, list[float]] = {}
        self.refusals: dict[str, str] = {}
        self.winner = ""
        self.winning_run: tuple[Run, Context] | None = None

    def median_us(self, name: str) -> float:
        return statistics.median(self.times.get(name, [math.inf]))

    def enter(
        self,
        call: Call,
        variant: str,
        set_up: Callable[[], Run],
        context: Context = contextlib.nullcontext,
    ) -> float:
        """Checks and times what `set_up` returns. Gives its median, or infinity if it fails."""
        name, best_us = f"{variant}/{call.layout}", self.median_us(self.winner)
        try:
            with context():
                run = set_up()
                call.check(run())
                self.times[name] = self.stopwatch.measure(run, self.seconds, best_us)
        except Exception as error:
            self.refusals[name] = first_line(error)
        if self.median_us(name) < best_us:
            self.winner, self.winning_run = name, (run, context)
        return self.median_us(name)

    def rerun(self) -> list[float]:
        """Times the winner again, as it was set up."""
        assert self.winning_run
        run, context = self.winning_run
        with context():
            return self.stopwatch.measure(run, self.seconds, math.inf)

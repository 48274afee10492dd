"""Times, memory and the machine's peak rate."""

import statistics
import threading
import time
from contextlib import contextmanager
from typing import NamedTuple

import psutil
import torch

from vlmlens._model.kernels import projected


class Timing(NamedTuple):
    median: float
    low: float
    high: float
    runs: int

    @classmethod
    def of(cls, seconds):
        return cls(statistics.median(seconds), min(seconds), max(seconds), len(seconds))

    def __str__(self):
        return f"{self.median:.4g} s ({self.low:.4g} to {self.high:.4g}, {self.runs} runs)"


def clock():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(work):
    start = clock()
    result = work()
    return clock() - start, result


def race(methods, runs):
    """Time methods in turns, after one warm-up, so that a drifting machine treats them alike."""
    results = {name: work() for name, work in methods.items()}
    rounds = [[timed(work)[0] for work in methods.values()] for _ in range(runs)]
    return dict(zip(methods, map(Timing.of, zip(*rounds, strict=True)), strict=True)), results


def show(name, timing, reference=None, note=""):
    ratio = "" if reference is None else f"{timing.median / reference.median:.3g}× vlmlens's"
    print(f"  {name:<56}{timing!s:<42}{ratio:<20}{note}", flush=True)


def agree(name, theirs, ours, dtype):
    error, limit = (
        float((theirs.float().cpu() - ours.float().cpu()).abs().max()),
        1e-3 if dtype == torch.float32 else 0.3,
    )
    if not error <= limit:
        raise SystemExit(f"{name} differs from vlmlens by {error}")
    return f"agrees within {error:.0e}"


def peak_rate(device, dtype):
    """The best FLOP/s of a large square product, by torch's default kernel or by the one that vlmlens picks."""
    side = 2048 if device == "cpu" else 8192
    x = torch.randn(side, side, device=device, dtype=dtype)
    linear = torch.nn.Linear(side, side, bias=False, device=device, dtype=dtype)
    kernels = [lambda: linear(x), lambda: projected(linear, x)]
    return 2 * side**3 / min(timed(kernel)[0] for kernel in kernels * 8)


def share_in_products(work):
    """The share of the time that the CPU spends inside matrix products and fused attention."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        seconds, _ = timed(work)
    names = ("mm", "linear_pointwise", "flash_attention_for_cpu")
    products = [event for event in profile.key_averages() if event.key.endswith(names)]
    return sum(event.self_cpu_time_total for event in products) / 1e6 / seconds


@contextmanager
def memory_growth(device):
    """Yields a list that ends up holding the most bytes in use above those at the start."""
    peak = [0]
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield peak
        peak[0] = torch.cuda.max_memory_allocated() - before
        return
    process, done = psutil.Process(), threading.Event()
    before = process.memory_info().rss

    def watch():
        while not done.wait(0.02):
            peak[0] = max(peak[0], process.memory_info().rss - before)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        done.set()

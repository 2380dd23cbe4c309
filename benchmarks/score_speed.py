"""The time and working memory of a fit and 2,000 queries, each case in a process of its own.

python -m benchmarks.score_speed
"""

import resource
import sys
import time
from collections.abc import Callable
from functools import partial

from benchmarks.processes import python
from benchmarks.score_accuracy import Problem, usual
from datamodules import Banana, Grid
from lit_pso.score import SSGE, NuMethod, Stein, Tikhonov

_WIDE = partial(Grid, 256)
CASES: dict[str, tuple[Callable, Callable, int]] = {
    "SSGE": (partial(SSGE, 1.0, 0.99), _WIDE, 2000),
    "SSGE as published": (partial(usual, max_centres=2000), _WIDE, 2000),
    "Stein": (partial(Stein, 1.0, 1.0), _WIDE, 2000),
    "Tikhonov": (partial(Tikhonov, 1.0, 0.001), _WIDE, 2000),
    "nu-method": (partial(NuMethod, 1.0, 20), _WIDE, 2000),
    "SSGE on many": (partial(SSGE, 1.0, 0.99), partial(Grid, 8), 100_000),
    "tuned SSGE on many": (SSGE, Banana, 100_000),
}


def resident_megabytes() -> float:
    """The memory that the process holds now."""
    with open("/proc/self/statm") as file:  # noqa: PTH123
        return int(file.read().split()[1]) * resource.getpagesize() / 1e6


def measure(name: str) -> None:
    """Print a case's CPU seconds, how far the peak memory rose, and its error."""
    make, target, rows = CASES[name]
    problem = Problem(target, seed=0, rows=rows)
    before, start = resident_megabytes(), time.process_time()
    error = problem.error_of(make)
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    shape = " x ".join(map(str, problem.samples.shape))
    print(f"{name}, {shape}: {seconds:.1f} s, {peak - before:.0f} MB, error {error:.4f}")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1])
    else:
        for name in CASES:
            print(
                python("-m", "benchmarks.score_speed", name, threads=1).output, end="", flush=True
            )

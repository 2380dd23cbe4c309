"""What the benchmarks of whole commands share: running one, and what it cost."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]


class Cost(NamedTuple):
    """A process's time on the clock and on the processor, its peak memory, and what it printed."""

    seconds: float
    cpu_seconds: float
    gigabytes: float
    output: str


def python(*args: object, threads: int | None = None) -> Cost:
    """Run Python in the checkout, start-up included."""
    env = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    command, start = [sys.executable, *map(str, args)], time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        log.seek(0)
        output = log.read()
    if process.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{output}")
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9, output)

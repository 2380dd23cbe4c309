"""The fit of `make demo` alone, and then beside one busy process for each core.

python -m benchmarks.busy_machine [further flags of the fit]

Start it on an idle machine. The fit gets torch's default threads.
"""

import os
import subprocess
import sys
import tempfile

from benchmarks.processes import python


def demo_seconds(busy: int, flags: list[str]) -> float:
    """The demo's time on the clock, while so many other processes compute without a pause."""
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(busy)]
    try:
        with tempfile.TemporaryDirectory() as folder:
            fit = "train.py", "fit", "--config", "configs/examples/demo.yaml"
            return python(*fit, "--trainer.default_root_dir", folder, *flags).seconds
    finally:
        for process in others:
            process.kill()
            process.wait()


def main() -> None:
    """Print both times and their ratio."""
    os.environ.pop("OMP_NUM_THREADS", None)
    cores = len(os.sched_getaffinity(0))
    alone, beside = (demo_seconds(busy, sys.argv[1:]) for busy in (0, cores))
    print(f"Alone on {cores} cores: {alone:.0f} s.")
    print(f"Beside {cores} busy processes: {beside:.0f} s, or {beside / alone:.2f} times as long.")


if __name__ == "__main__":
    main()

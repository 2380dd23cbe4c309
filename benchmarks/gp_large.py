"""Measure time and peak memory on generated tables of up to 1.3 million rows and 9 inputs.

python -m benchmarks.gp_large [--inducing 512 512] [--rows 325000 650000 1300000] [--seconds S]

Each fit has a process of its own. `--seconds` cuts it short, as `--trainer.max_time` does, and
keeps few rows for the closing validation.
"""

import argparse
import multiprocessing
import resource
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.gp_tools import fit


def write_table(path: Path, rows: int) -> None:
    """Write Friedman's first test function, with four idle inputs and noise of deviation 0.1."""
    random = np.random.default_rng(0)
    x = random.random((rows, 9))
    y = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + x[:, 3:5] @ [10, 5]
    np.savetxt(path, np.column_stack([x, random.normal(y, 0.1)]), "%.6f", delimiter=",")


def measure(path: Path, inducing: list[int], seconds: int | None) -> None:
    """Fit the table, and print the figures of this process."""
    data = {"path": path, "target": -1, "val_fraction": 0.005 if seconds else 0.1}
    limit = seconds and {"seconds": seconds}
    run = fit("regression", path.parent, data, {"inducing": inducing}, max_time=limit)
    steps, peak = run.steps, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seen = min(len(steps) * run.data.batch_size, len(run.data.split("train")))
    print(
        f"fit {run.seconds:.0f} s  pass over {seen:,} rows {sum(steps):.1f} s, "
        f"{1e6 * sum(steps) / seen:.1f} s a million  peak {peak * 1024 / 1e9:.2f} GB  "
        f"validation RMSE {run.model.progress.metrics['val/rmse']:.4f}",
        flush=True,
    )


def main() -> None:
    """Measure each size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inducing", type=int, nargs="+", default=[512, 512])
    parser.add_argument("--rows", type=int, nargs="+", default=[325_000, 650_000, 1_300_000])
    parser.add_argument("--seconds", type=int)
    args = parser.parse_args()
    for rows in args.rows:
        print(f"{rows:9,} rows: ", end="", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            write_table(path := Path(scratch) / "table.csv", rows)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(measure, (path, args.inducing, args.seconds))


if __name__ == "__main__":
    main()

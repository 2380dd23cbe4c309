"""Processor time and peak memory of whole commands, at some rows and at ten times as many.

python -m benchmarks.growth [NAME ...]

Each command runs on one thread. `start-up` is what any command costs before it reads a row.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from pyarrow import csv, table

from benchmarks.processes import Cost, python

TABLE_FITS = {
    "density": "--data.path={0}",
    "gp_regression": "--data.path={0} --data.target y --model.inducing [512,512]",
    "score": "--data.path={0}",
    # The others take a capped number of steps. With few, what the rows cost stands out.
    "conditional_density": "--data.path={0} --data.given a --model.steps 50 --model.down.steps 50",
    "ratio": "--data.numerator={0} --data.denominator={0} --model.steps 50",
    "mutual_information": "--data.path={0} --data.given a --model.steps 50",
    "generator": "--data.path={0} --model.steps 50",
    "functional_bnn": "--data.path={0} --data.target y --model.steps 50",
}
TABLE_ROWS, IMAGES, PREDICTED_ROWS = 10_000, 2000, 500_000


def write_table(path: Path, rows: int) -> None:
    """Write four inputs and a target, in pieces: a child's peak memory starts from its parent's."""
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        for start in range(0, rows, 100_000):
            a, b, c, d, noise = random.normal(size=(5, min(100_000, rows - start)))
            columns = {"a": a, "b": a**2 + b, "c": c, "d": c * d, "y": np.sin(a) + b + noise / 5}
            piece = table({name: values.round(6) for name, values in columns.items()})
            csv.write_csv(piece, file, csv.WriteOptions(include_header=not start))


def command(*args: object) -> Cost:
    """Run `train.py`."""
    return python("train.py", *args, threads=1)


def fit_table(config: str, rows: int, folder: Path, *flags: object) -> Cost:
    """Fit a generated table."""
    write_table(path := folder / "table.csv", rows)
    own = [word.format(path) for word in TABLE_FITS[config].split()]
    task = "--config", f"configs/{config}.yaml", *own, *flags
    return command("fit", *task, "--trainer.default_root_dir", folder)


def measure(name: str, times: int, folder: Path) -> tuple[int, Cost]:
    """The rows of a command at a multiple of its usual size, and its cost."""
    if name in TABLE_FITS:
        return times * TABLE_ROWS, fit_table(name, times * TABLE_ROWS, folder)
    if name == "conv_gp":
        task = "--config", "configs/cifar10/conv_gp.yaml", "--model.patches", 128
        data = "--data.root", os.environ["LIT_PSO_DATA"], "--data.rows", times * IMAGES
        return times * IMAGES, command("fit", *task, *data, "--trainer.default_root_dir", folder)
    if not (best := folder / "density/version_0/checkpoints/best.ckpt").exists():
        fit_table(
            "density", 1000, folder, "--model.down.network", "null", "--trainer.callbacks", "[]"
        )
    write_table(source := folder / "new.csv", times * PREDICTED_ROWS)
    files = "--input", source, "--output", folder / "scores.csv"
    return times * PREDICTED_ROWS, command("predict", "--ckpt_path", best, *files)


if __name__ == "__main__":
    cost = command("fit", "--help")
    print(f"start-up: {cost.cpu_seconds:.0f} s, {cost.gigabytes:.2f} GB", flush=True)
    for name in sys.argv[1:] or [*TABLE_FITS, "conv_gp", "predict"]:
        with tempfile.TemporaryDirectory() as scratch:
            for multiple in (1, 10):
                count, cost = measure(name, multiple, Path(scratch))
                figures = f"{cost.cpu_seconds:.0f} s, {cost.gigabytes:.2f} GB"
                print(f"{name}, {count:,} rows: {figures}", flush=True)

"""What `KernelAlignment` adds to a fit at its defaults, figures and TensorBoard included.

python -m benchmarks.ntk_overhead [--steps 1000 3000 10000] [--features 2 10]
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from lit_pso.callbacks import KernelAlignment
from lit_pso.data import TensorData
from lit_pso.modules import Regression
from lit_pso.nets import BlockDiagonalSurface
from lit_pso.training import make_trainer, quiet_lightning


class Timed(KernelAlignment):
    """The callback with a stopwatch on its hooks. Two whole fits differ by more than it costs."""

    seconds = 0.0

    def on_train_batch_start(self, *args: Any) -> None:
        start = time.perf_counter()
        super().on_train_batch_start(*args)
        self.seconds += time.perf_counter() - start

    def on_train_end(self, *args: Any) -> None:
        start = time.perf_counter()
        super().on_train_end(*args)
        self.seconds += time.perf_counter() - start


def measure(steps: int, features: int) -> str:
    """Fit the density's default surface, with its batch of 512 points, and return a table row."""
    torch.manual_seed(0)
    x = torch.randn(20_000, features)
    data, callback = TensorData(x, x.sin().sum(1), batch_size=512), Timed()
    with tempfile.TemporaryDirectory() as folder, quiet_lightning():
        trainer = make_trainer(Path(folder), callbacks=[callback], enable_progress_bar=False)
        start = time.perf_counter()
        trainer.fit(Regression(BlockDiagonalSurface, steps=steps), data)
        training = time.perf_counter() - start - callback.seconds
    return (
        f"| {features} | {steps:,} | {training:.1f} s | {len(callback._schedule.steps)} "
        f"| {callback.seconds:.2f} s | {callback.seconds / training:.1%} |"
    )


def main() -> None:
    """Print a row for each length of fit and width of input."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[1000, 3000, 10_000])
    parser.add_argument("--features", type=int, nargs="+", default=[2, 10])
    arguments = parser.parse_args()
    print("| Inputs | Steps | Rest of the fit | Snapshots | Their time | Added |")
    for features, steps in itertools.product(arguments.features, arguments.steps):
        print(measure(steps, features), flush=True)


if __name__ == "__main__":
    main()

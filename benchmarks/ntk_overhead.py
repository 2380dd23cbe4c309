"""What `KernelAlignment` adds to a fit at its defaults, figures and TensorBoard included.

python -m benchmarks.ntk_overhead [--steps 1000 3000 10000] [--features 2 10]
python -m benchmarks.ntk_overhead --examples resnet text pinn [--minutes 5]

All times are CPU seconds of one thread, the run's limit and the callback's own budget too.
"""

import argparse
import importlib
import itertools
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from lit_pso.callbacks import KernelAlignment
from lit_pso.data import TensorData
from lit_pso.modules import Regression
from lit_pso.nets import BlockDiagonalSurface
from lit_pso.training import make_trainer, quiet_lightning


class Timed(KernelAlignment):
    """The callback with a stopwatch on every hook. Two whole fits differ by more than it costs."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds = 0.0
        for name in vars(KernelAlignment):
            if name.startswith("on_"):
                setattr(self, name, partial(self._timed, getattr(self, name)))

    def _timed(self, hook: Callable[..., None], *args: Any) -> None:
        start = time.perf_counter()
        hook(*args)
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
        return _row(features, steps, time.perf_counter() - start, callback)


def measure_example(name: str, minutes: float) -> str:
    """Run one of `examples` for so long, with its dashboard under runs/, and return a table row."""
    torch.manual_seed(0)
    model, callback = importlib.import_module(f"examples.{name}").Model(), Timed()
    options: dict[str, Any] = {"enable_checkpointing": False, "enable_progress_bar": False}
    logger, limit = TensorBoardLogger("runs", name), timedelta(minutes=minutes)
    with quiet_lightning():
        trainer = Trainer(
            max_time=limit, max_epochs=-1, callbacks=[callback], logger=logger, **options
        )
        start = time.perf_counter()
        trainer.fit(model)
    return _row(name, trainer.global_step, time.perf_counter() - start, callback)


def _row(name: object, steps: int, seconds: float, callback: Timed) -> str:
    training = seconds - callback.seconds
    return (
        f"| {name} | {steps:,} | {training:.1f} s | {len(callback._schedule.steps)} "
        f"| {callback.seconds:.2f} s | {callback.seconds / training:.1%} |"
    )


@mock.patch.multiple(time, perf_counter=time.process_time, monotonic=time.process_time)
def main() -> None:
    """Print a row for each length of fit and width of input."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[1000, 3000, 10_000])
    parser.add_argument("--features", type=int, nargs="+", default=[2, 10])
    parser.add_argument("--examples", nargs="+", default=[])
    parser.add_argument("--minutes", type=float, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| Inputs | Steps | Rest of the fit | Snapshots | Their time | Added |")
    for name in arguments.examples:
        print(measure_example(name, arguments.minutes), flush=True)
    sizes = [] if arguments.examples else itertools.product(arguments.features, arguments.steps)
    for features, steps in sizes:
        print(measure(steps, features), flush=True)


if __name__ == "__main__":
    main()

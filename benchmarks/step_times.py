"""The time of each family's gradient step in the Trainer, at its default size, on generated rows.

Run as a script, under torchrun, it prints that of the deep kernel GP on several devices.
"""

import contextlib
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from datamodules.labelled_images import LabelledImages
from lit_pso import modules, pso
from lit_pso.data import InMemoryDataModule, TensorData, TwoTensors
from lit_pso.io.images import Pictures
from lit_pso.training import make_trainer, quiet_lightning

_LONG: dict[str, Any] = {"steps": 10_000, "epochs": 10_000}
_GP: dict[str, Any] = {"steps": 10_000, "hyper_steps": 2}
_NETWORK = partial(pso.Autoregressive, steps=2)


class Family(NamedTuple):
    """What makes a model, and what its rows look like."""

    model: Callable[..., Any]
    rows: str


FAMILIES = {
    "PSO": Family(partial(modules.PSO, down=pso.Gaussian), "x"),
    "density": Family(partial(modules.Density, down=pso.Gaussian, **_LONG), "x"),
    "conditional density": Family(
        partial(modules.ConditionalDensity, down=_NETWORK, **_LONG), "given"
    ),
    "ratio": Family(partial(modules.Ratio, **_LONG), "two samples"),
    "mutual information": Family(partial(modules.MutualInformation, **_LONG), "given"),
    "generator": Family(partial(modules.Generator, **_LONG), "x"),
    "sliced score": Family(partial(modules.SlicedScoreMatching, **_LONG), "x"),
    "regression": Family(modules.Regression, "target"),
    "functional BNN": Family(partial(modules.FunctionalBNN, prior_steps=2), "target"),
    "GP regression": Family(partial(modules.GPRegression, **_GP), "target"),
    "GP classification": Family(partial(modules.GPClassification, **_GP), "label"),
    "MIGE": Family(partial(modules.MIGE, **_LONG), "images"),
    "critic InfoMax": Family(partial(modules.CriticInfoMax, **_LONG), "images"),
    "deep kernel GP": Family(partial(modules.DeepKernelGP, **_LONG), "images"),
    "deep conv GP": Family(modules.DeepConvGP, "images"),
}


class _TimedError(Exception):
    """Ends a fit without its closing validation."""


class Stopwatch(Callback):
    """Times some steps, after four that compile and warm up."""

    def __init__(self, steps: int) -> None:
        self.steps, self.seconds = steps, 0.0

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        if (done := trainer.global_step - 4) in (0, self.steps):
            torch.get_device_module(pl_module.device).synchronize()
            self.seconds = time.perf_counter() - self.seconds
            if done:
                raise _TimedError


class _Noise(LabelledImages):
    """Random images of CIFAR-10's size, with ten labels."""

    def read(self) -> Pictures:
        count = 16 * self.batch_size
        pixels = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
        return Pictures(pixels, [str(index % 10) for index in range(count)], None)


def _data(rows: str, batch: int) -> InMemoryDataModule:
    if rows == "images":
        return _Noise(batch_size=batch)
    x, other = torch.randn(2, 64 * batch, 8)
    y: Tensor = x[:, 0].sin() + 0.1 * other[:, 0]
    if rows == "two samples":
        return TwoTensors(x, other + 0.3, batch_size=4 * batch)
    beside: dict[str, Any] = {
        "given": {"given": y},
        "target": {"y": y},
        "label": {"y": (y > 0).long()},
    }
    return TensorData(x, **beside.get(rows, {}), batch_size=4 * batch)


def step_seconds(name: str, accelerator: str, compiled: bool, steps: int, batch: int) -> float:
    """The mean time of a step in the Trainer, on so many images or four times as many rows."""
    family = FAMILIES[name]
    torch.manual_seed(0)
    watch = Stopwatch(steps)
    with quiet_lightning(), contextlib.suppress(_TimedError):
        trainer = make_trainer(
            accelerator=accelerator,
            callbacks=[watch],
            enable_progress_bar=False,
            limit_val_batches=0,
        )
        trainer.fit(family.model(compile=compiled), _data(family.rows, batch))
        raise RuntimeError("The fit was stopped before its steps had been timed.")
    return watch.seconds / steps


if __name__ == "__main__":
    seconds = step_seconds("deep kernel GP", sys.argv[1], False, *map(int, sys.argv[2:]))
    print(f"\nSeconds a step: {seconds}\n")

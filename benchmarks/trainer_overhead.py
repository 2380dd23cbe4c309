"""The time of a surface step under the Trainer, against the same step in a bare loop.

The Trainer has its progress bar and TensorBoard logging on. The two take turns, in one process.
"""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback

from lit_pso import pso
from lit_pso.data import TensorData
from lit_pso.modules import AdamW, Density
from lit_pso.nets import BlockDiagonalSurface
from lit_pso.training import make_trainer, quiet_lightning

ROWS, FEATURES, BATCH, STEPS = 20_000, 10, 256, 600


class Stopwatch(Callback):
    """Sums the time of the training epochs, leaving out their validations."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def on_train_epoch_start(self, *args: Any) -> None:
        self.seconds -= time.perf_counter()

    def on_validation_start(self, *args: Any) -> None:
        self.seconds += time.perf_counter()


def trainer_and_bare_step(x: torch.Tensor) -> tuple[float, float]:
    """Seconds for a step under the Trainer, and for the module's same step in a bare loop."""
    watch, model, data = Stopwatch(), Density(down=pso.Gaussian, steps=STEPS), TensorData(x)
    with tempfile.TemporaryDirectory() as folder, quiet_lightning():
        make_trainer(Path(folder), callbacks=[watch], max_steps=1 + STEPS).fit(model, data)
    phase, train = model.to(x.device).phases()[1], data.split("train").to(x.device)
    (optimizer,) = phase.optimizers()
    start = time.perf_counter()
    for index in range(STEPS):
        up = model.training_input(train[torch.randint(len(train), (BATCH,))])
        loss = phase.step(phase.prepare(up, index), index)
        assert loss is not None
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    torch.get_device_module(x.device).synchronize()
    return watch.seconds / STEPS, (time.perf_counter() - start) / STEPS


def minimal_step(x: torch.Tensor) -> float:
    """Seconds for a step in plain torch, which also skips scaling, smoothing and averaging."""
    surface, instance = BlockDiagonalSurface(FEATURES).to(x.device), pso.LDE()
    optimizer = AdamW(surface.parameters())
    start = time.perf_counter()
    for _ in range(STEPS):
        up = x[torch.randint(ROWS, (BATCH,))]
        heights = surface(torch.cat([up, torch.randn_like(up)]))
        optimizer.zero_grad()
        pso.force_loss(instance, *heights.split(BATCH)).backward()
        optimizer.step()
    torch.get_device_module(x.device).synchronize()
    return (time.perf_counter() - start) / STEPS


if __name__ == "__main__":
    rows = torch.randn(ROWS, FEATURES, device="cuda" if torch.cuda.is_available() else "cpu")
    rounds = [(*trainer_and_bare_step(rows), minimal_step(rows)) for _ in range(3)]
    ours, bare, minimal = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"Trainer {ours:.2f} ms; bare loop {bare:.2f} ms, ratio {ours / bare:.2f}")
    print(f"minimal PSO loop {minimal:.2f} ms, ratio {ours / minimal:.2f}")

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

ROWS, FEATURES, BATCH, STEPS = 20_000, 10, 256, 1000


class Stopwatch(Callback):
    """Sums the time of the training epochs, leaving out their validations."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def on_train_epoch_start(self, *args: Any) -> None:
        self.seconds -= time.perf_counter()

    def on_validation_start(self, *args: Any) -> None:
        self.seconds += time.perf_counter()


def trainer_step(x: torch.Tensor) -> float:
    """Seconds for a step under the Trainer."""
    watch = Stopwatch()
    with tempfile.TemporaryDirectory() as folder, quiet_lightning():
        model = Density(down=pso.Gaussian, steps=STEPS)
        trainer = make_trainer(Path(folder), callbacks=[watch], max_steps=1 + STEPS)
        trainer.fit(model, TensorData(x))
    return watch.seconds / STEPS


def bare_step(x: torch.Tensor) -> float:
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
    heights.sum().item()  # Waits for a GPU.
    return (time.perf_counter() - start) / STEPS


if __name__ == "__main__":
    rows = torch.randn(ROWS, FEATURES, device="cuda" if torch.cuda.is_available() else "cpu")
    pairs = [(trainer_step(rows), bare_step(rows)) for _ in range(3)]
    ours, bare = (statistics.median(times) for times in zip(*pairs, strict=True))
    print(f"Trainer {1e3 * ours:.2f} ms, bare loop {1e3 * bare:.2f} ms, ratio {ours / bare:.2f}")

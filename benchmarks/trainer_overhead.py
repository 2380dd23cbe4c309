"""The time of a Trainer step of our modules, against a minimal LightningModule's.

All have the same network, optimiser and loss, under one stock Trainer. A density also warps and
smooths its rows, and averages its weights. They take turns, in one process, and the figure is the
least CPU time of each.
"""

import time
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.distributions import Normal

from lit_pso import pso
from lit_pso.data import Batch, TensorData
from lit_pso.modules import PSO, AdamW, Density
from lit_pso.nets import BlockDiagonalSurface
from lit_pso.training import quiet_lightning

ROWS, FEATURES, STEPS, TURNS = 20_000, 10, 200, 5


class Minimal(LightningModule):
    """PSO against a standard Gaussian, and nothing else."""

    def __init__(self) -> None:
        super().__init__()
        self.surface, self.instance = BlockDiagonalSurface(FEATURES), pso.NCE()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        up = batch.x.float()
        x = torch.cat([up, torch.randn_like(up)])
        log_down = Normal(0.0, 1.0, validate_args=False).log_prob(x).sum(1)
        return pso.force_loss(self.instance, *(self.surface(x) - log_down).chunk(2))

    def configure_optimizers(self) -> Any:
        optimizer = AdamW(self.parameters())
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Stopwatch(Callback):
    """Times the steps from the end of the first to the end of the last."""

    seconds = 0.0

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *args: Any) -> None:
        if trainer.global_step in (1, STEPS):
            self.seconds = time.process_time() - self.seconds


MODELS: dict[str, Callable[[], LightningModule]] = {
    "minimal": Minimal,
    "PSO": lambda: PSO(BlockDiagonalSurface, down=pso.Gaussian, optimizer=AdamW),
    "Density": lambda: Density(down=pso.Gaussian),
}


def step_seconds(model: LightningModule, data: TensorData) -> float:
    """The mean CPU time of a step."""
    quiet: dict[str, Any] = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    watch = Stopwatch()
    with quiet_lightning():
        trainer = Trainer(
            accelerator="cpu", max_steps=STEPS, limit_val_batches=0, callbacks=[watch], **quiet
        )
        trainer.fit(model, data)
    return watch.seconds / (STEPS - 1)


if __name__ == "__main__":
    rows = TensorData(torch.randn(ROWS, FEATURES))
    turns = [[step_seconds(make(), rows) for make in MODELS.values()] for _ in range(TURNS)]
    least = [min(times) for times in zip(*turns, strict=True)]
    for name, seconds in zip(MODELS, least, strict=True):
        print(f"{name:8} {1e3 * seconds:.2f} ms, ratio {seconds / least[0]:.2f}")

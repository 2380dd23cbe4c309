"""A run's two checkpoints."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn

from lit_pso.files import replacing
from lit_pso.modules import PhasedModule


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes a checkpoint beside its place and then renames it, so none is ever half written."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        with replacing(Path(path)) as scratch, scratch.open("wb") as file:
            torch.save(checkpoint, file)


class RunCheckpoints(Checkpoint):
    """After each validation, write `last.ckpt` to resume from and, if it is better, `best.ckpt`.

    The finished model always counts as the best: its phases have kept their best weights already,
    and the closing ones normalise or calibrate it.

    Args:
        folder: Where the checkpoints go.
        config: The command's settings beside the model and the data, for resuming.
    """

    def __init__(self, folder: Path, config: dict[str, Any] | None = None) -> None:
        self.best_path, self.last_path = folder / "best.ckpt", folder / "last.ckpt"
        self.config = config or {}
        self.best_score: float | None = None
        self.best_metrics: dict[str, float] = {}

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != TrainerFn.FITTING or trainer.sanity_checking:
            return
        assert isinstance(pl_module, PhasedModule)
        score, progress = pl_module.merit, pl_module.progress
        if self.best_score is None or progress.finished or (score or 0) > self.best_score:
            self.best_score, self.best_metrics = score, progress.metrics
            trainer.save_checkpoint(self.best_path, weights_only=False)
        trainer.save_checkpoint(self.last_path, weights_only=False)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Without this, a resumed run would count the time of the earlier ones against max_time.
        checkpoint["callbacks"].pop("Timer", None)

    def state_dict(self) -> dict[str, Any]:
        return {"config": self.config, "best_score": self.best_score, "best": self.best_metrics}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.best_path.exists():
            self.best_score, self.best_metrics = state_dict["best_score"], state_dict["best"]

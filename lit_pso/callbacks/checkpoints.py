"""A run's two checkpoints."""

import time
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn

from lit_pso.callbacks.interrupt import polling
from lit_pso.core.errors import UserError, require_positive
from lit_pso.io.files import Place, exists, place, remove_scraps, replacing
from lit_pso.modules import BaseModule

CHECKPOINT_MINUTES = 10.0


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes a checkpoint beside its place and then renames it, so none is ever half written."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        with replacing(path) as scratch, scratch.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # Closing the archive fails too, and hides the cause.
                raise (error.__context__ or error) from None


class RunCheckpoints(Checkpoint):
    """After each validation, write `last.ckpt` to resume from and, if it is better, `best.ckpt`.

    The finished model counts as the best, unless it has overfitted by more than its `tolerance`.

    Args:
        folder: Where the checkpoints go.
        config: The command's settings beside the model and the data, for resuming.
        minutes: The longest stretch of training without a `last.ckpt`.
    """

    def __init__(
        self,
        folder: Place,
        config: dict[str, Any] | None = None,
        minutes: float = CHECKPOINT_MINUTES,
    ) -> None:
        require_positive(checkpoint_minutes=minutes)
        self.best_path, self.last_path = place(folder, "best.ckpt"), place(folder, "last.ckpt")
        self.config, self.minutes = config or {}, minutes
        self.best_score: float | None = None
        self.best_metrics: dict[str, float] = {}
        self._saved_at, self._saved_final = 0.0, False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_at, self._saved_final = time.monotonic(), False
        if isinstance(pl_module, BaseModule) and not pl_module.progress.metrics:
            self.best_score = None  # That of an earlier fit with this Trainer does not count.
        if trainer.is_global_zero:
            remove_scraps(self.best_path)
            remove_scraps(self.last_path)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        due = time.monotonic() - self._saved_at >= 60 * self.minutes
        due = polling(trainer) and trainer.strategy.reduce_boolean_decision(due, all=False)
        if due or trainer.should_stop:  # A launcher may not wait for the closing validation.
            self._save(trainer, self.last_path)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != TrainerFn.FITTING or trainer.sanity_checking:
            return
        assert isinstance(pl_module, BaseModule)
        score, progress = pl_module.signed_monitor, pl_module.progress
        best = self.best_score
        better = best is None or (score or 0) > best
        if progress.final and best is not None:  # Two infinite scores differ by NaN, and tie.
            better = not best - (score or 0) > pl_module.tolerance(best)
        if trainer.strategy.broadcast(better):  # Other nodes may not see an earlier best.ckpt.
            self.best_score, self.best_metrics = score, progress.metrics
            self._save(trainer, self.best_path)
        self._save(trainer, self.last_path)
        self._saved_final = progress.final

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """No validation has seen the finished model if there is none, or under weight averaging."""
        if stage != TrainerFn.FITTING:
            return
        assert isinstance(pl_module, BaseModule)
        progress = pl_module.progress
        if progress.final and (progress.finished or not progress.metrics) and not self._saved_final:
            self._save(trainer, self.best_path)
            self._save(trainer, self.last_path)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Without this, a resumed run would count the time of the earlier ones against max_time.
        checkpoint["callbacks"].pop("Timer", None)

    def state_dict(self) -> dict[str, Any]:
        return {"config": self.config, "best_score": self.best_score, "best": self.best_metrics}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if exists(self.best_path):
            self.best_score, self.best_metrics = state_dict["best_score"], state_dict["best"]

    def _save(self, trainer: Trainer, path: Place) -> None:
        """Write a checkpoint. If the first device cannot, all stop with its error."""
        failure = None
        try:
            trainer.save_checkpoint(path, weights_only=False)
        except UserError as error:
            failure = error
            trainer.strategy.barrier()  # It ends `save_checkpoint`, where the others wait.
        if failure := trainer.strategy.broadcast(failure):
            raise failure
        self._saved_at = time.monotonic()

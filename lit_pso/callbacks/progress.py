"""One progress bar for all the steps of a fit, whose epochs may be a step or two long."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm.auto import tqdm

from lit_pso.core.progress import bar
from lit_pso.modules import BaseModule


class StepProgressBar(ProgressBar):
    """Show the steps, and the monitor at the last validation; or the rows predicted."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: tqdm | None = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        if self._enabled and isinstance(pl_module, BaseModule):
            done, name = pl_module.steps_done, "training" if pl_module.steps else "closed form"
            if self._bar is None:
                self._bar = bar(desc=f"{name:<15}", total=pl_module.progress.steps, initial=done)
            self._bar.update(done - self._bar.n)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None and isinstance(pl_module, BaseModule):
            if (value := pl_module.progress.metrics.get(pl_module.monitor)) is not None:
                self._bar.set_postfix_str(f"{pl_module.monitor} {value:.4f}", refresh=False)
            if trainer.should_stop:
                self._close()

    def on_predict_start(self, *args: Any) -> None:
        if self._enabled:
            self._bar = bar(desc="predicting", unit="row", unit_scale=True, delay=2)

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *args: Any
    ) -> None:
        if self._bar is not None:
            self._bar.update(len(batch) * trainer.world_size)

    def on_train_end(self, *args: Any) -> None:
        self._close()

    def on_predict_end(self, *args: Any) -> None:
        self._close()

    def on_exception(self, *args: Any) -> None:
        self._close()

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

"""A progress bar for each phase."""

import sys
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm.auto import tqdm

from lit_pso.modules import PhasedModule


class PhaseProgressBar(ProgressBar):
    """Show each phase's steps, and the monitor at the last validation; or the rows predicted."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: tqdm | None = None
        self._phase = -1

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any
    ) -> None:
        assert isinstance(pl_module, PhasedModule)
        if self._enabled and self._bar is None and (phase := pl_module.phase):
            self._phase = pl_module.progress.phase
            done = pl_module.progress.step
            self._bar = _bar(desc=f"{phase.name:<15}", total=phase.steps, initial=done, unit="step")

    def on_train_batch_end(self, *args: Any) -> None:
        if self._bar is not None:
            self._bar.update()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None and isinstance(pl_module, PhasedModule):
            value = pl_module.progress.metrics[pl_module.monitor]
            self._bar.set_postfix_str(f"{pl_module.monitor} {value:.4f}", refresh=False)
            if pl_module.progress.phase != self._phase:
                self._bar.total = self._bar.n  # The phase may have ended early.
                self._close()

    def on_predict_start(self, *args: Any) -> None:
        if self._enabled:
            self._bar = _bar(desc="predicting", unit="row", unit_scale=True, delay=2)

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


def _bar(**options: Any) -> tqdm:
    return tqdm(dynamic_ncols=True, mininterval=0.2 if sys.stderr.isatty() else 10, **options)

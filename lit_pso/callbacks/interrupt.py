"""Stopping on Ctrl-C, on a scheduler's signal or at a time limit, with a usable model."""

import signal
import sys
import threading
from types import FrameType
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Timer

# Under SLURM, Lightning would answer SIGUSR1 by saving in the middle of a step.
_SIGNALS = "SIGINT", "SIGTERM", "SIGUSR1"


class GracefulInterrupt(Callback):
    """Make a signal to any device end the fit within ten steps, with a validation and checkpoints.

    A second Ctrl-C aborts at once.

    Attributes:
        received: The number of the signal that this process got, or 0.
    """

    def __init__(self) -> None:
        self.received = 0
        self._previous: dict[int, Any] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.received = 0
        if threading.current_thread() is threading.main_thread():
            numbers = (number for number in signal.Signals if number.name in _SIGNALS)
            self._previous = {number: signal.signal(number, self._on_signal) for number in numbers}

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        if _polling(pl_module) and trainer.strategy.reduce_boolean_decision(
            bool(self.received), all=False
        ):
            trainer.should_stop = True

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Lightning would predict on after SIGTERM, and write a checkpoint on SIGUSR1."""
        if threading.current_thread() is threading.main_thread():
            numbers = (number for number in signal.Signals if number.name in _SIGNALS[1:])
            self._previous = {n: signal.signal(n, lambda n, _: sys.exit(128 + n)) for n in numbers}

    on_test_start = on_predict_start

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self.on_predict_start(trainer, pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._release()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._release()

    def on_exception(self, trainer: Trainer, *args: Any) -> None:
        self._release()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.received = number
        signal.signal(signal.SIGINT, self._previous[signal.SIGINT])

    def _release(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        self._previous = {}


class PollingTimer(Timer):
    """Lightning's `max_time`, without its broadcast at every step."""

    @property
    def state_key(self) -> str:
        return "Timer"

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        if _polling(pl_module):
            super().on_train_batch_end(trainer)


def _polling(module: LightningModule) -> bool:
    return getattr(module, "polling", True)

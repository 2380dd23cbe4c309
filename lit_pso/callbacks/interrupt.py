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
_POLL_EVERY = 10


def polling(trainer: Trainer) -> bool:
    """Whether devices may now ask each other whether to stop, which makes them wait."""
    return trainer.world_size == 1 or trainer.global_step % _POLL_EVERY == 0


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
        if polling(trainer):
            self._stop_if_asked(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._stop_if_asked(trainer)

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

    def _stop_if_asked(self, trainer: Trainer) -> None:
        if trainer.strategy.reduce_boolean_decision(bool(self.received), all=False):
            trainer.should_stop = True

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.received = number
        signal.signal(signal.SIGINT, self._previous[signal.SIGINT])

    def _release(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        self._previous = {}


class PollingTimer(Timer):
    """Lightning's `max_time`, counting the warm start, and without a broadcast at each step."""

    @property
    def state_key(self) -> str:
        return "Timer"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().on_train_start(trainer, pl_module)

    def on_fit_start(self, *args: Any, **kwargs: Any) -> None:
        """Even a fit that is out of time takes a step, so as to end with a checkpoint."""

    on_train_start = on_fit_start

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if polling(trainer):
            super().on_train_batch_end(trainer)

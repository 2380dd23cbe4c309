"""Trainer settings that cannot work with a fit in phases or with predict, each refused by name."""

import logging
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    EarlyStopping,
    GradientAccumulationScheduler,
    StochasticWeightAveraging,
)
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from lit_pso.core.errors import UserError
from lit_pso.core.phase import Phase
from lit_pso.core.private import is_spawned

_ROUNDS = "The model decides when to validate, and needs each validation."
_STOPS = "The model decides when it is done."

log = logging.getLogger(__name__)


def callbacks_of(trainer: Trainer, kind: type) -> list[Any]:
    """A Trainer's callbacks of a class."""
    return [c for c in trainer.callbacks if isinstance(c, kind)]  # type: ignore[attr-defined]


def check_trainer(trainer: Trainer) -> None:
    """Raise for the first setting that the fit would otherwise ignore or trip over."""
    trial = bool(trainer.fast_dev_run)  # type: ignore[attr-defined]
    refusals = {
        "overfit_batches": (vars(trainer)["overfit_batches"], "Use a smaller file."),
        "val_check_interval": (not _is_whole(trainer.val_check_interval) and not trial, _ROUNDS),
        "check_val_every_n_epoch": (trainer.check_val_every_n_epoch != 1, _ROUNDS),
        "limit_val_batches": (trainer.limit_val_batches == 0, _ROUNDS),
        "limit_train_batches": (
            not _is_whole(trainer.limit_train_batches) and not trial,
            "Use --trainer.max_steps.",
        ),
        "reload_dataloaders_every_n_epochs": (
            vars(trainer)["reload_dataloaders_every_n_epochs"],
            "Use an IterableDataset.",
        ),
        "min_epochs": (trainer.min_epochs, _STOPS),
        "min_steps": (trainer.min_steps, _STOPS),
        "precision": (trainer.precision in ("16-true", "bf16-true"), "Use bf16-mixed."),
        "accelerator": (trainer.strategy.root_device.type == "mps", "MPS lacks float64: use cpu."),
        "strategy": (
            not isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy)
            or is_spawned(trainer.strategy),
            "Use ddp.",
        ),
    }
    for name, (refused, remedy) in refusals.items():
        if refused:
            raise UserError(f"This value of --trainer.{name} is not supported. {remedy}")
    for kind in (BatchSizeFinder, GradientAccumulationScheduler, StochasticWeightAveraging):
        if callbacks_of(trainer, kind):
            raise UserError(
                f"{kind.__name__} needs epochs that are all alike, and a fit in phases has none. "
                "A batch size, accumulate_grad_batches and WeightAveraging work."
            )


def check_unspent(trainer: Trainer) -> None:
    """Raise if an earlier fit has used up the Trainer, which would now take no step."""
    limits = (trainer.global_step, trainer.max_steps), (trainer.current_epoch, trainer.max_epochs)
    if any(0 < (most or 0) <= done for done, most in limits):
        raise UserError(
            "An earlier fit used up this Trainer's max_steps or max_epochs. Make a new one."
        )


def warn_of_early_end(trainer: Trainer, unfinished: Sequence[Phase]) -> None:
    """Name a setting that ended the fit, if it means something else here than in most models."""
    if any(stopper.stopped_epoch for stopper in callbacks_of(trainer, EarlyStopping)):
        names = ", ".join(phase.name for phase in unfinished)
        log.warning(
            f"Warning: EarlyStopping ended the fit with these phases unfinished: {names}. "
            "Raise its patience, or leave it out: phases keep their best weights themselves."
        )
    elif trainer.current_epoch == trainer.max_epochs:
        log.warning(
            "Warning: max_epochs stopped the fit before its end. An epoch is the steps between "
            "two validations, not a pass over the rows. With max_epochs=-1 it stops by itself."
        )


def check_predictor(trainer: Trainer) -> None:
    """Raise for a setting that would leave rows out of the prediction file."""
    if not _is_whole(trainer.limit_predict_batches):
        raise UserError(
            "predict writes every row. Leave out --trainer.limit_predict_batches and "
            "--trainer.fast_dev_run."
        )


def _is_whole(share: float | None) -> bool:
    """Lightning reads 1.0 as all batches and 1 as one batch."""
    return isinstance(share, float) and share == 1.0

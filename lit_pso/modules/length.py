"""How long a fit is: the Trainer's limit if it has one, and otherwise the model's own steps."""

import math
from typing import TYPE_CHECKING

from lightning.pytorch import Trainer

from lit_pso.core.errors import UserError
from lit_pso.data import InMemoryDataModule

if TYPE_CHECKING:
    from lit_pso.modules.base import BaseModule

_UNSET_EPOCHS = 1000  # What Lightning puts in place of a max_epochs that was not given.


def limit(trainer: Trainer) -> float | None:
    """The step at which `max_steps` or `max_epochs` ends the fit, if either was given.

    It is infinite for a number of epochs over a loader without a length.
    """
    if trainer.max_steps == -1 and trainer.max_epochs in (None, -1, _UNSET_EPOCHS):
        return None
    steps = trainer.estimated_stepping_batches
    return math.inf if steps == -1 else steps


def spent(trainer: Trainer) -> bool:
    """Whether the Trainer has taken its `max_steps`."""
    return 0 < trainer.max_steps <= trainer.global_step


def steps_in_an_epoch(trainer: Trainer, data: InMemoryDataModule) -> int:
    """The optimiser steps in one epoch, before or after Lightning has looked at the loader."""
    batches, most = data.train_batches(trainer.world_size), trainer.limit_train_batches
    batches = min(batches, most) if isinstance(most, int) else int(batches * most)
    return max(1, math.ceil(batches / trainer.accumulate_grad_batches))


def check_limits(trainer: Trainer, closed_form: bool) -> None:
    """Raise for limits under which a fit would see none of its rows, or count some twice."""
    used_up = spent(trainer) or 0 < (trainer.max_epochs or 0) <= trainer.current_epoch
    if used_up and not trainer.ckpt_path:
        raise UserError("This Trainer reached its limit in an earlier fit. Make a new Trainer.")
    if closed_form and (trainer.min_steps or (trainer.min_epochs or 0) > 1):
        raise UserError("A fit in closed form takes one epoch. Leave out min_epochs and min_steps.")


def total_steps(model: "BaseModule") -> int:
    """The steps that a model's current fit will take."""
    trainer = model.trainer
    last = limit(trainer) if model.steps else None
    if last is not None and last < math.inf:
        return max(1, int(last) - model.progress.first_step)
    per_epoch = steps_in_an_epoch(trainer, model.data)
    most = per_epoch * (trainer.max_epochs or -1)  # Even an unset one stops at 1000.
    if last is not None:  # So many epochs over a stream, whose length is a guess.
        return most
    fewest = max(trainer.min_steps or 0, (trainer.min_epochs or 0) * per_epoch)
    steps = max(model.own_steps(per_epoch), fewest)
    return min(steps, most) if most > 0 else steps


def count_stream(model: "BaseModule", batch_idx: int) -> None:
    """Replace the guess at a stream's length, once this batch has ended it."""
    trainer = model.trainer
    if trainer.is_last_batch and limit(trainer) == math.inf:
        per_epoch = math.ceil((batch_idx + 1) / trainer.accumulate_grad_batches)
        epochs_left = (trainer.max_epochs or 1) - trainer.current_epoch - 1
        model.progress.steps = model.steps_done + epochs_left * per_epoch


def is_at_its_end(model: "BaseModule") -> bool:
    """Whether the batch that has just ended was the fit's last."""
    trainer, is_done = model.trainer, model.steps_done >= model.progress.steps
    if not model.steps:  # The pass ends with the loader, or at the most rows of a stream.
        return trainer.is_last_batch or is_done or spent(trainer)
    return is_done and (trainer.is_last_batch or limit(trainer) != math.inf)  # Streams run out.


def is_out_of_patience(model: "BaseModule") -> bool:
    """Whether a fit of the model's own length has gone too long without a better score."""
    trainer, progress = model.trainer, model.progress
    if not model.patience or limit(trainer) or trainer.min_steps or trainer.min_epochs:
        return False
    return (model.steps_done - progress.best_step) / progress.steps > model.patience

"""Phases: the stretches of steps that make up a fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lit_pso.core.optim import warmup_cosine, warmup_linear  # noqa: F401


def _nothing() -> None:
    return None


def _always() -> bool:
    return True


def _unchanged(batch: Any, index: int) -> Any:
    return batch


@dataclass
class Phase:
    """A stretch of training steps with one purpose, such as fitting the down density.

    A phase runs in rounds. Each round is one Lightning epoch and ends with a validation, so every
    phase gets the progress bar, the checkpoints and `max_time`. A step should take at most a few
    seconds, since a run stops only between steps.

    Attributes:
        name: What the progress bar calls it.
        steps: How many steps it takes, unless `patience` ends it sooner.
        step: Called with the batch and the step's index in the phase. It returns the loss to
            descend, or None if it has done its own update.
        optimizers: Makes the optimisers that descend the loss.
        schedule: The learning rate's multiplier, given the fraction of the phase that is done.
        max_grad_norm: Scale the gradient down to this norm where it is longer.
        batch_size: Rows in a batch on each device. None takes the datamodule's.
        ordered: Give consecutive rows, split among the devices, rather than random ones.
        shared_rows: Give every device the same rows, for a loss that is no mean over rows.
        shared_noise: Give every device the same random numbers, so that a step without
            a loss does the same on all.
        round_steps: Steps between validations. None validates only at the end.
        start: Called once, before the first step.
        settle: Called before each validation, to make the model usable as it stands.
        keep_best: End with the weights of the best round, rather than the last.
        score: What `keep_best` and `patience` maximise. None takes the module's monitor, and
            then the weights from before the phase compete too.
        patience: End after this many rounds in a row without a better score.
        gather: Called before a checkpoint, to bring all devices' part of `state` to the first.
        state: Tensors and plain data that the steps share, held in checkpoints during the phase.
        prepare: Turns the batch and the index into what a gradient step is given. Where `step` is
            compiled this is not, so it holds whatever work differs from step to step.
        guarded: Skip a step whose gradient is not finite, and factorise with more jitter after it.
        wanted: Asked when the phase before it ends. If false, this one is passed over.
    """

    name: str
    steps: int
    step: Callable[[Any, int], Tensor | None]
    optimizers: Callable[[], Sequence[Optimizer]] = tuple
    schedule: Callable[[float], float] = warmup_cosine
    max_grad_norm: float | None = None
    batch_size: int | None = None
    ordered: bool = False
    shared_rows: bool = False
    shared_noise: bool = False
    round_steps: int | None = None
    start: Callable[[], None] = _nothing
    settle: Callable[[], None] = _nothing
    keep_best: bool = False
    score: Callable[[], float] | None = None
    patience: int | None = None
    state: dict[str, Any] = field(default_factory=dict)
    gather: Callable[[], object] = _nothing
    prepare: Callable[[Any, int], Any] = _unchanged
    guarded: bool = False
    wanted: Callable[[], bool] = _always

    @property
    def descends(self) -> bool:
        """Whether it has optimisers."""
        return self.optimizers is not tuple

    @property
    def accumulates(self) -> bool:
        """Whether a step's gradient can be summed over several batches."""
        return self.descends and not (self.ordered or self.shared_rows)

    def round_end(self, step: int) -> int:
        """The number of steps done when the round that holds `step` ends."""
        length = self.round_steps or self.steps
        return min(self.steps, (step // length + 1) * length)

"""Fitting a down density by gradient steps on its likelihood."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_pso.core.errors import require_positive
from lit_pso.core.phase import Phase
from lit_pso.pso.down import DownDensity

_BATCH = 256
_ROUNDS = 10
_FEWEST_STEPS = 200


@dataclass(frozen=True)
class Descent:
    """The most steps, the most passes over the points, and AdamW's settings."""

    steps: int
    epochs: int
    learning_rate: float
    weight_decay: float

    def __post_init__(self) -> None:
        require_positive(steps=self.steps, epochs=self.epochs, learning_rate=self.learning_rate)


def likelihood_phase(
    name: str,
    density: DownDensity,
    loss: Callable[[Tensor], Tensor],
    train: Tensor,
    val: Tensor,
    descent: Descent,
) -> Phase:
    """The phase that descends a batch's loss, and keeps its best round on held-out points."""
    steps = min(descent.steps, max(_FEWEST_STEPS, descent.epochs * len(train) // _BATCH))

    def optimizers() -> list[torch.optim.Optimizer]:
        rate, decay = descent.learning_rate, descent.weight_decay
        return [torch.optim.AdamW(density.parameters(), rate, weight_decay=decay, fused=True)]

    return Phase(
        name,
        steps,
        lambda batch, index: loss(batch),
        optimizers,
        max_grad_norm=5.0,
        batch_size=_BATCH,
        round_steps=max(20, steps // _ROUNDS),
        keep_best=True,
        score=lambda: float(density.log_prob(val).clamp_min(-50.0 * density.features).mean()),
        patience=4,
    )

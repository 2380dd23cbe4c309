"""Fitting a down density by gradient steps on its likelihood."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lit_pso.core.errors import require_positive
from lit_pso.core.phase import Phase
from lit_pso.pso.down import DownDensity

_BATCH = 256
_ROUNDS = 10
_FEWEST_STEPS = 200
_EMBEDDING_RATE = 0.2  # As a share of the density's own learning rate.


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
    embed: nn.Module | None = None,
) -> Phase:
    """The phase that descends a batch's loss, and keeps its best round on held-out points.

    Points reach the density through `embed`, if there is one, which is trained with it.
    """
    embed = nn.Identity() if embed is None else embed
    steps = min(descent.steps, max(_FEWEST_STEPS, descent.epochs * len(train) // _BATCH))

    def optimizers() -> list[torch.optim.Optimizer]:
        rate, decay = descent.learning_rate, descent.weight_decay
        groups: list[dict[str, Any]] = [{"params": density.parameters()}]
        if learnt := [p for p in embed.parameters() if p.requires_grad]:
            groups.append({"params": learnt, "lr": _EMBEDDING_RATE * rate})
        return [torch.optim.AdamW(groups, rate, weight_decay=decay, fused=True)]

    def score() -> float:
        return float(density.log_prob(embed(val)).clamp_min(-50.0 * density.features).mean())

    return Phase(
        name,
        steps,
        lambda batch, index: loss(embed(batch)),
        optimizers,
        max_grad_norm=5.0,
        batch_size=_BATCH,
        round_steps=max(20, steps // _ROUNDS),
        keep_best=True,
        score=score,
        patience=4,
    )

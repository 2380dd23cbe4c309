"""Fitting a down density by gradient steps on its likelihood."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lit_pso.core.errors import require_positive
from lit_pso.core.optim import descend
from lit_pso.pso.down.base import DownDensity
from lit_pso.pso.down.embedded import Embed

_BATCH = 256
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


def maximise_likelihood(
    name: str,
    density: DownDensity,
    log_likelihood: Callable[[Tensor], Tensor],
    train: Tensor,
    score: Callable[[float], float],
    descent: Descent,
    embed: Embed | None = None,
) -> None:
    """Climb the mean log-likelihood of batches, and end with the weights that scored best.

    Args:
        name: What the progress bar calls it.
        density: What is trained.
        log_likelihood: Gives the log-likelihoods of a batch.
        train: The training points.
        score: Gives a held-out score, from the share of the steps that is done.
        descent: The length of the descent, and its rates.
        embed: Points reach the density through it, and it is trained too.
    """
    steps = min(descent.steps, max(_FEWEST_STEPS, descent.epochs * len(train) // _BATCH))
    batches, rate = _batches(train), descent.learning_rate
    groups: list[dict[str, Any]] = [{"params": density.parameters()}]
    if embed and (learnt := embed.learnt_parameters()):
        groups.append({"params": learnt, "lr": _EMBEDDING_RATE * rate})
    optimizer = torch.optim.AdamW(groups, rate, weight_decay=descent.weight_decay, fused=True)

    def loss() -> Tensor:
        batch = next(batches)
        with embed.learning() if embed else nullcontext():
            return -log_likelihood(embed(batch) if embed else batch).mean()

    descend(name, loss, optimizer, steps, max_grad_norm=5.0, score=score)


def held_out_score(density: DownDensity, val: Tensor) -> float:
    """The mean log-density of points, in which no single one can count without limit."""
    return float(density.log_prob(val).clamp_min(-50.0 * density.features).mean())


def _batches(rows: Tensor) -> Iterator[Tensor]:
    """Endless passes over the rows in full batches, each pass in a new order."""
    size = min(_BATCH, len(rows))
    while True:
        order = torch.randperm(len(rows), device=rows.device)
        yield from (rows[indices] for indices in order.split(size)[: len(rows) // size])

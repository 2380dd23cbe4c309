"""A pass over the rows that gives q in closed form, under any of a regression's noise models."""

from collections.abc import Iterable

import torch
from torch import Tensor

from lit_pso.core.precision import full_precision
from lit_pso.gp.closed_form import Statistics
from lit_pso.gp.exact import Rows
from lit_pso.gp.model import SparseGP
from lit_pso.gp.noise import Noise


class Pass:
    """Adds up the rows' sites. Those that depend on f take its mean from before the pass.

    Args:
        model: The GP.
        noise_model: How the targets scatter.
        noise: The noise variances.

    Attributes:
        sums: Those of the rows so far.
    """

    def __init__(self, model: SparseGP, noise_model: Noise, noise: Tensor) -> None:
        self.strategy = model.variational_strategy
        self.noise_model, self.noise = noise_model, noise.detach()
        self.sums = Statistics.zeros(self.strategy.q)
        self._mean = torch.cat([block.mean.detach() for block in self.strategy.q.blocks], -1)

    @torch.no_grad()
    @full_precision
    def add(self, rows: Rows, unforeseen: bool = False) -> None:
        """Add a batch. If its rows are `unforeseen`, the mean of f says nothing about them."""
        projection, weight, f = self.strategy.project(rows.x), rows.weight, None
        if (reweights := self.noise_model.iterations > 1) and not unforeseen:
            f = (projection.prior_mean + self._mean @ torch.cat(projection.features)).T
        targets, variance = self.noise_model.sites(rows.x, rows.y, f, self.noise)
        if reweights:
            weight = self.noise / variance[:, 0] * (1 if weight is None else weight)
        self.sums.add(projection, targets if self.strategy.multitask else targets[:, 0], weight)

    def over(self, batches: Iterable[Rows], unforeseen: bool = False) -> "Pass":
        """Add all these batches."""
        for rows in batches:
            self.add(rows, unforeseen)
        return self

    def solve(self, *others: Statistics) -> None:
        """Set q to the best one for these rows, and for those that other sums stand for."""
        sums = (sum(rest, own) for own, *rest in zip(self.sums, *others, strict=True))
        Statistics(*sums).solve(self.strategy.q, self.noise)

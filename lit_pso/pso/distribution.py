"""A fitted density in torch's own terms: as a distribution, and as a module for export."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints


class FittedDistribution(Distribution):
    """A distribution of rows, whose draws have no gradient.

    Args:
        log_prob: Gives the log-densities of (..., features) rows.
        sample: Gives (count, *batch_shape, features) draws, for a count.
        features: The number of columns.
        batch_shape: That of a conditional density's conditions.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real_vector

    def __init__(
        self,
        log_prob: Callable[[Tensor], Tensor],
        sample: Callable[[int], Tensor],
        features: int,
        batch_shape: Sequence[int] = (),
    ) -> None:
        super().__init__(torch.Size(batch_shape), torch.Size([features]), validate_args=False)
        self._log_prob, self._sample = log_prob, sample

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_prob(value)

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        count = math.prod(sample_shape)
        draws = self._sample(max(1, count))[:count]
        return draws.reshape(*sample_shape, *self.batch_shape, *self.event_shape)


class LogDensity(nn.Module):
    """A frozen copy of a fitted density, from (N, d) rows in the data's units to N log-densities.

    It reads no values back, as `torch.export` requires. So a row with an empty cell gives NaN.

    Args:
        scaling: Maps rows to the density's points, and has that map's `log_det`.
        density: Has the points' `log_prob`.
        dtype: That of the points.
        embed: What a conditional density's points pass through first.
        given: How many columns, from the first, are conditions. Those may be empty.
    """

    def __init__(
        self,
        scaling: Any,
        density: Any,
        dtype: torch.dtype,
        embed: nn.Module | None = None,
        given: int = 0,
    ) -> None:
        super().__init__()
        parts = copy.deepcopy((scaling, density, embed or nn.Identity()))
        self.scaling, self.density, self.embed = parts
        self.dtype, self.given = dtype, given
        self.eval().requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        points = self.embed(self.scaling(x).to(self.dtype))
        log_prob = self.density.log_prob(points) + self.scaling.log_det(x)
        return log_prob.masked_fill(x[:, self.given :].isnan().any(1), math.nan).to(x.dtype)

"""The density that PSO fits to a mixed table."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.quasirandom import SobolEngine

from lit_pso.core.private import is_traced
from lit_pso.pso.density import TiltedDensity
from lit_pso.pso.down.masked import MaskedTable

_CANDIDATES, _POINTS = 16, 2**16


class OnCells(nn.Module):
    """A surface on the features that a table's down density makes of its cells."""

    def __init__(self, features: Callable[[Tensor], Tensor], surface: nn.Module) -> None:
        super().__init__()
        self._features, self.surface = features, surface

    def forward(self, x: Tensor) -> Tensor:
        return self.surface(self._features(x))


class TiltedTable(TiltedDensity):
    """A `TiltedDensity` on cells. The density of a row with gaps is that of its other cells.

    It is P^D of those, times the mean of exp(d) over a fixed quasi-random set of completions.
    """

    down: MaskedTable

    def log_tilt(self, x: Tensor) -> Tensor:
        if is_traced():
            return super().log_tilt(x)
        if not self.tilt.strength:
            return x.new_zeros(len(x)) - self.log_z
        heights, gaps = self.tilt(x), x.isnan().any(1)
        if gaps.any():
            rows = x[gaps].detach().split(_POINTS // _CANDIDATES)
            heights = heights.index_put((gaps,), torch.cat([self._mean_tilt(r) for r in rows]))
        return heights - self.log_z

    @torch.no_grad()
    def sample(self, count: int) -> Tensor:
        if not self.tilt.strength:
            return self.down.sample(count)
        candidates = min(math.ceil(_CANDIDATES / 2 / float(self.efficiency)), 4 * _CANDIDATES)
        size = _POINTS // candidates
        return torch.cat(
            [self._resample(min(size, count - i), candidates) for i in range(0, count, size)]
        )

    @torch.no_grad()
    def complete(self, x: Tensor, count: int) -> Tensor:
        """(N, count, d) draws of the cells that are NaN, given each row's others."""
        x = x.repeat_interleave(count, 0)
        if not self.tilt.strength:
            return self.down.complete(x).unflatten(0, (-1, count))
        chosen = []
        for rows in x.split(_POINTS // _CANDIDATES):
            draws = self.down.complete(rows.repeat_interleave(_CANDIDATES, 0))
            picks = self.tilt(draws).view(len(rows), -1).softmax(1).multinomial(1)
            chosen.append(draws.unflatten(0, (len(rows), -1)).take_along_dim(picks[..., None], 1))
        return torch.cat(chosen)[:, 0].unflatten(0, (-1, count))

    def conditionals(self, x: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Those of the down density, which one pass gives without sampling noise."""
        return self.down.conditionals(x)

    def _mean_tilt(self, x: Tensor) -> Tensor:
        with torch.device("cpu"):
            noise = SobolEngine(2 * x.shape[1], scramble=True, seed=0).draw(_CANDIDATES)
        noise = noise.to(x).view(_CANDIDATES, -1, 2).repeat(len(x), 1, 1)
        draws = self.down.fill(x.repeat_interleave(_CANDIDATES, 0), noise, self.down.orders[0])
        return self.tilt(draws).view(len(x), -1).logsumexp(1) - math.log(_CANDIDATES)

"""The conditional density that PSO fits."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.quasirandom import SobolEngine

from lit_pso.core.private import is_traced
from lit_pso.core.tensors import chunks
from lit_pso.pso.density import Tilt
from lit_pso.pso.down.autoregressive import Autoregressive
from lit_pso.pso.down.masked import MaskedTable

_POINTS = 2**15  # Down samples that exist at once.


class TiltedConditional(nn.Module):
    """The density p(x | y) = P^D(x | y) exp(d(x, y)) / Z(y), on points [y, x].

    Z(y) is the mean of exp(d) over down samples for that y. They come from one fixed quasi-random
    sequence, so a row's density is the same whenever and with whichever other rows it is asked for.

    Args:
        down: The down density P^D, with its conditions.
        surface: The network behind d, which sees whole points.
        draws: The down samples behind each Z(y), and behind each draw.
    """

    noise: Tensor

    def __init__(self, down: Autoregressive | MaskedTable, surface: nn.Module, draws: int) -> None:
        super().__init__()
        self.down, self.tilt = down, Tilt(surface, down.features)
        self.draws = math.ceil(draws / down.members)  # From each member.
        shape = down.members, self.draws, down.features - down.given, 2
        with torch.device("cpu"):
            noise = SobolEngine(2 * shape[2], scramble=True, seed=0).draw(shape[0] * shape[1])
        self.register_buffer("noise", noise.reshape(shape), persistent=False)

    def log_prob(self, points: Tensor) -> Tensor:
        """The (N,) normalised log-densities, differentiable in the modelled columns."""
        return self.down.log_prob(points) + self.log_tilt(points)

    def log_tilt(self, points: Tensor) -> Tensor:
        """What the surface adds to the down density's logarithm: d - log Z. Nothing, at a gap."""
        if not is_traced() and not self.tilt.strength:
            return points.new_zeros(len(points))
        with torch.no_grad():
            given = self._chunks(points[:, : self.down.given])
            log_sums = torch.cat([self._heights(self.quadrature(y)).logsumexp(1) for y in given])
        added = self.tilt(points) - log_sums + math.log(self.draws * self.down.members)
        return added.masked_fill(points[:, self.down.given :].isnan().any(1), 0)

    def quadrature(self, given: Tensor) -> Tensor:
        """The fixed (N, draws, features) down samples for N rows of conditions."""
        members, noise = self.down.members, self.noise.to(given)
        repeated = given.repeat_interleave(self.draws, 0).expand(members, -1, -1)
        points = self.down.transform(repeated, noise.repeat(1, given.shape[0], 1, 1))
        return points.unflatten(1, (-1, self.draws)).transpose(0, 1).flatten(1, 2)

    @torch.no_grad()
    def sample(self, given: Tensor) -> Tensor:
        """One whole point for each row of conditions, resampled from down samples by exp(d)."""
        if not self.tilt.strength:
            return self.down.sample_given(given)
        chosen = []
        for rows in self._chunks(given):
            draws = self.down.sample_given(rows.repeat_interleave(self.draws, 0))
            draws = draws.unflatten(0, (len(rows), self.draws))
            picks = self._heights(draws).softmax(1).multinomial(1)
            chosen.append(draws.take_along_dim(picks[..., None], 1)[:, 0])
        return torch.cat(chosen)

    @torch.no_grad()
    def beside_draws(self, points: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Chunks of (n, 1 + draws, features) points, each followed by its `quadrature`.

        With them come their log-weights d, and their log-densities up to each row's log Z.
        """
        for rows in self._chunks(points):
            draws = torch.cat([rows[:, None], self.quadrature(rows[:, : self.down.given])], 1)
            log_down = self.down.log_prob(draws.flatten(0, 1)).reshape(draws.shape[:2])
            heights = self._heights(draws) if self.tilt.strength else torch.zeros_like(log_down)
            yield draws, heights, log_down + heights

    def _heights(self, points: Tensor) -> Tensor:
        return self.tilt(points.flatten(0, 1)).reshape(points.shape[:2])

    def _chunks(self, given: Tensor) -> tuple[Tensor, ...]:
        return chunks(given, max(1, _POINTS // (self.draws * self.down.members)))

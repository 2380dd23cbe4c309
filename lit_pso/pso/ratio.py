"""The log-ratio that PSO fits to two samples, as a sum over bridges between them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from lit_pso.nets.layers import zero_output
from lit_pso.pso.gaussian_start import GaussianStart
from lit_pso.tensors import thinned

_CHUNK = 2**18  # Input numbers that go through the surface at once.
_FIT_ROWS = 200_000
_FEW_VALUES = 12  # A column with no more values than this is never averaged.
_APART = 0.05  # Samples that a classifier tells apart with fewer errors need bridges.


class Pairs(NamedTuple):
    """N points that push up, then N that push down, and the bridge that each belongs to."""

    x: Tensor
    bridge: Tensor

    def pick(self, heights: Tensor) -> Tensor:
        """Each point's height on its own bridge, from its (2 N, bridges) heights on all."""
        return heights.gather(1, self.bridge[:, None]).squeeze(1)


class TelescopedRatio(nn.Module):
    """log P^U / P^D, as the sum of the log-ratios between neighbouring waymarks.

    Samples that barely overlap say little of their ratio. Waymarks mix the two in equal steps, so
    that each overlaps the next (Rhodes, Xu and Gutmann, 2020), and each such bridge is an output of
    one surface. With one bridge, the waymarks are the samples themselves.

    Args:
        surface: A network whose last `nn.Linear` is its output layer. That layer is replaced.
        features: The number of columns, or 0 for images, which take no start and no mixing.
        bridges: The most bridges that it can use.

    Example:
        >>> from lit_pso.nets import DenseSurface
        >>> TelescopedRatio(DenseSurface(2), 2, bridges=4)(torch.ones(3, 2)).tolist()
        [0.0, 0.0, 0.0]
    """

    bridges: Tensor
    strength: Tensor
    centres: Tensor
    box: Tensor
    continuous: Tensor

    def __init__(self, surface: nn.Module, features: int, bridges: int) -> None:
        super().__init__()
        self.surface, self.features = zero_output(surface, bridges), features
        self.quadratic = GaussianStart(features, bridges)
        self.register_buffer("bridges", torch.tensor(bridges))
        self.register_buffer("strength", torch.tensor(1.0))
        self.register_buffer("centres", torch.zeros(2, features))
        self.register_buffer("box", torch.tensor([[-math.inf], [math.inf]]).repeat(1, features))
        self.register_buffer("continuous", torch.ones(features, dtype=torch.bool))

    def forward(self, x: Tensor) -> Tensor:
        """The (N,) log-ratios. Outside the box around both samples, they are those at its edge."""
        x = x.clamp(*self.box) if self.features else x
        return (self.start(x) + self.strength * self._heads(self.surface, x)).sum(1)

    def heights(self, surface: nn.Module, pairs: Pairs) -> Tensor:
        """The log-ratios of the points' own bridges, under a surface that is being trained."""
        return pairs.pick(self.start(pairs.x) + self._heads(surface, pairs.x))

    def pairs(self, up: Tensor, down: Tensor) -> Pairs:
        """Deal N up and N down samples out to the bridges, and mix them into both ends of each."""
        count = int(self.bridges)
        bridge = torch.arange(len(up), device=up.device) * count // len(up)
        if count == 1:
            return Pairs(torch.cat([up, down]), bridge.repeat(2))
        coin = torch.rand_like(up[:, :1])
        ends = [self._mix(up, down, (bridge[:, None] + i).to(up) / count, coin) for i in (0, 1)]
        return Pairs(torch.cat(ends), bridge.repeat(2))

    @torch.no_grad()
    def survey(self, up: Tensor, down: Tensor) -> None:
        """Note the training samples' box, their centres, and which columns have few values."""
        pooled = torch.cat([up, down])
        low, high = pooled.aminmax(dim=0)
        self.box.copy_(torch.stack([low - 0.1 * (high - low), high + 0.1 * (high - low)]))
        self.centres.copy_(torch.stack([up.mean(0), down.mean(0)]))
        some = thinned(pooled, 10_000).sort(0).values
        self.continuous.copy_((some.diff(dim=0) != 0).sum(0) >= _FEW_VALUES)

    @torch.no_grad()
    def bridge_if_apart(self, train: tuple[Tensor, Tensor], val: tuple[Tensor, Tensor]) -> None:
        """Go down to one bridge, unless Gaussians or nearest neighbours part the held-out rows."""
        with self.bridges.device:
            quadratic = GaussianStart(self.features, 1)
        quadratic.coefficients.copy_(self._candidates(train, 1)[-1])
        known = [thinned(side, min(2000, *map(len, train))) for side in train]

        def nearer_up(x: Tensor) -> Tensor:
            return torch.cdist(x, known[1]).amin(1) - torch.cdist(x, known[0]).amin(1)

        up, down = (thinned(side, 2000) for side in val)
        errors = [
            ((judge(up) <= 0).float().mean() + (judge(down) >= 0).float().mean()) / 2
            for judge in (nearer_up, lambda x: quadratic(x, 1))
        ]
        if min(errors) >= _APART:
            self.bridges.fill_(1)

    @torch.no_grad()
    def choose_start(self, train: tuple[Tensor, Tensor], val: tuple[Tensor, Tensor]) -> None:
        """Start from the Gaussian log-ratio that does best on the held-out rows, or from zero."""
        count, pairs = int(self.bridges), self._held_out(*val)
        candidates, heights = self._candidates(train, count), []
        for candidate in candidates:
            self.quadratic.coefficients[:count] = candidate
            heights.append(pairs.pick(self.start(pairs.x)))
        self.quadratic.coefficients[:count] = candidates[_choose(torch.stack(heights), val)[0]]

    @torch.no_grad()
    def temper(self, val: tuple[Tensor, Tensor]) -> float:
        """Set the factor on the surface that suits the held-out rows, and give their loss."""
        pairs = self._held_out(*val)
        start, heads = map(pairs.pick, (self.start(pairs.x), self._heads(self.surface, pairs.x)))
        # A bridge is judged between its waymarks but used far beyond them, so it is never enlarged.
        factors = torch.arange(12 if self.bridges == 1 else 11, device=heads.device).to(heads) / 10
        best, loss = _choose(start + factors[:, None] * heads, val)
        self.strength.copy_(factors[best])
        return loss

    def _mix(self, up: Tensor, down: Tensor, t: Tensor, coin: Tensor) -> Tensor:
        """Points whose mean and covariance lie a share t of the way from up's to down's."""
        spread = (1 - t).sqrt() * (up - self.centres[0]) + t.sqrt() * (down - self.centres[1])
        mixed = self.centres[0].lerp(self.centres[1], t) + spread
        return torch.where(self.continuous, mixed, torch.where(coin < t, down, up))

    def start(self, x: Tensor) -> Tensor:
        """The (N, bridges) log-ratios that the surface adds to."""
        count = int(self.bridges)
        if not self.features:
            return x.new_zeros(len(x), count)
        return torch.cat([self.quadratic(rows, count) for rows in _chunks(x)])

    def _heads(self, surface: nn.Module, x: Tensor) -> Tensor:
        heads = torch.cat([surface(rows).reshape(len(rows), -1) for rows in _chunks(x)])
        return heads[:, : int(self.bridges)].to(x.dtype)

    def _candidates(self, train: tuple[Tensor, Tensor], bridges: int) -> list[Tensor]:
        up, down = (thinned(side, _FIT_ROWS) for side in train)
        return GaussianStart.candidates(up, down, self.continuous, bridges)

    def _held_out(self, up: Tensor, down: Tensor) -> Pairs:
        """Pairs in which every bridge gets enough rows, and each row is used about equally."""
        count = min(max(len(up), len(down), 1024 * (int(self.bridges) - 1)), 20_000)
        index = torch.arange(count, device=up.device)
        return self.pairs(up[index % len(up)], down[(index + index // len(up)) % len(down)])


def _chunks(x: Tensor) -> tuple[Tensor, ...]:
    return x.split(max(1, _CHUNK // max(32, x.shape[1:].numel())))


def _choose(heights: Tensor, val: tuple[Tensor, Tensor]) -> tuple[int, float]:
    """The row of (candidates, 2 N) heights with the least logistic loss, and that loss.

    The first row wins unless another beats it by a standard error.
    """
    up, down = heights.chunk(2, dim=1)
    losses = softplus(-up), softplus(down)
    means = (losses[0] + losses[1]).mean(1).nan_to_num(math.inf)
    best = int(means.argmin())
    sides = zip(losses, map(len, val), strict=True)
    variance = sum((loss[best] - loss[0]).var(correction=0) / rows for loss, rows in sides)
    best = best if means[0] - means[best] > variance**0.5 else 0
    return best, float(means[best])

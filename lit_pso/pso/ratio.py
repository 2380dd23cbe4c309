"""The log-ratio that PSO fits to two samples, as a sum over bridges between them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from lit_pso.core.tensors import thinned
from lit_pso.nets.layers import zero_output
from lit_pso.pso.gaussian_start import Moments, quadratic
from lit_pso.pso.waymarks import Draw, Waymarks, on_up_side

_CHUNK = 2**18  # Input numbers that go through the surface at once.
_FIT_ROWS, _HELD_OUT_ROWS = 200_000, 20_000
_FEW_VALUES = 12  # A column with no more values than this is never averaged.
_APART = 0.05  # Samples that Gaussians tell apart with fewer errors need bridges.

Samples = tuple[Tensor, Tensor]


class Pairs(NamedTuple):
    """N points that push up, then N that push down, and the bridge that each belongs to."""

    x: Tensor
    bridge: Tensor

    def pick(self, heights: Tensor) -> Tensor:
        """Each point's height on its own bridge, from its (2 N, bridges) heights on all."""
        return heights.gather(1, self.bridge[:, None]).squeeze(1)


class TelescopedRatio(nn.Module):
    """log P^U / P^D, as the sum of the log-ratios between neighbouring waymarks.

    Samples that barely overlap say little of their ratio. Waymarks that each overlap the next
    say more (Rhodes, Xu and Gutmann, 2020). Here they lead from either sample to a Gaussian, and
    each such bridge is an output of one surface. A lone bridge joins the samples themselves.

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
    coefficients: Tensor
    box: Tensor
    continuous: Tensor

    def __init__(self, surface: nn.Module, features: int, bridges: int) -> None:
        super().__init__()
        self.surface, self.features = zero_output(surface, bridges), features
        self.waymarks = Waymarks(features)
        self.register_buffer("bridges", torch.tensor(bridges))
        self.register_load_state_dict_post_hook(_read_bridges)
        self._count = bridges  # The buffer's value, without a wait for the device.
        self.register_buffer("strength", torch.ones(bridges))
        self.register_buffer("coefficients", torch.zeros(features + 1, features + 1).double())
        self.register_buffer("box", torch.tensor([[-math.inf], [math.inf]]).repeat(1, features))
        self.register_buffer("continuous", torch.ones(features, dtype=torch.bool))

    def forward(self, x: Tensor) -> Tensor:
        """The (N,) log-ratios. Outside the box around both samples, they are those at its edge."""
        x = x.clamp(*self.box) if self.features else x
        heads = self._heads(self.surface, x)
        return self.start(x) + (self.strength[: heads.shape[1]] * heads).sum(1)

    def replicas(self, x: Tensor) -> Tensor:
        """The (N, K) log-ratios of the fits whose mean this is, each without a K-th of the rows."""
        return self(x)[:, None]

    def start(self, x: Tensor) -> Tensor:
        """The (N,) log-ratios of the Gaussians, which the surface adds to."""
        if not self.features:
            return x.new_zeros(len(x))
        return torch.cat([quadratic(self.coefficients, rows) for rows in chunks(x)])

    def heights(self, surface: nn.Module, pairs: Pairs) -> Tensor:
        """The log-ratios of the points' own bridges, under a surface that is being trained."""
        return self._bridge_start(pairs.x) + pairs.pick(self._heads(surface, pairs.x))

    def pairs(self, up: Tensor, down: Tensor) -> Pairs:
        """Deal N up and N down samples out to the bridges, and mix them into both ends of each."""
        count = self._count
        bridge = torch.arange(len(up), device=up.device) * count // len(up)
        if count == 1:
            return Pairs(torch.cat([up, down]), bridge.repeat(2))
        ends = self.waymarks(up, down, bridge, count, self.continuous, self._draw())
        return Pairs(ends, bridge.repeat(2))

    @property
    def is_bridged(self) -> bool:
        """Whether it uses several bridges."""
        return self._count > 1

    def use_bridges(self, count: int) -> None:
        """Set the number of bridges in use."""
        self.bridges.fill_(count)
        self._count = count

    @torch.no_grad()
    def survey(self, up: Tensor, down: Tensor) -> None:
        """Note the training samples' box, and which columns have few values."""
        pooled = torch.cat([up, down])
        low, high = pooled.aminmax(dim=0)
        self.box.copy_(torch.stack([low - 0.1 * (high - low), high + 0.1 * (high - low)]))
        some = thinned(pooled, 10_000).sort(0).values
        self.continuous.copy_((some.diff(dim=0) != 0).sum(0) >= _FEW_VALUES)

    @torch.no_grad()
    def bridge_if_apart(self, train: Samples, val: Samples) -> None:
        """Go down to one bridge, unless the samples' Gaussians part the held-out rows."""
        form = self._moments(train).log_ratio()
        up, down = (quadratic(form, thinned(side, _HELD_OUT_ROWS)) for side in val)
        if ((up <= 0).float().mean() + (down >= 0).float().mean()) / 2 >= _APART:
            self.use_bridges(1)

    @torch.no_grad()
    def choose_start(self, train: Samples, val: Samples) -> None:
        """Take the Gaussians that do best on the held-out rows. A lone bridge may take none."""
        moments = self._moments(train)
        if self._count > 1:
            rows = [thinned(side, _HELD_OUT_ROWS) * self.continuous for side in val]
            self.coefficients.copy_(self.waymarks.fit(moments, rows))
        else:
            starts, x = moments.starts(), self._held_out(*val).x
            heights = torch.stack([quadratic(start, x) for start in starts])
            self.coefficients.copy_(starts[_choose(heights, val)[0]])

    @torch.no_grad()
    def temper(self, val: Samples) -> float:
        """Set the factor on each side's bridges that suits held-out rows, and give their loss."""
        count, pairs, loss = self._count, self._held_out(*val), 0.0
        start, heads = self._bridge_start(pairs.x), pairs.pick(self._heads(self.surface, pairs.x))
        # A bridge is judged between its waymarks but used far beyond them, so it is never enlarged.
        factors = torch.arange(12 if count == 1 else 11, device=heads.device).to(heads) / 10
        for side in torch.arange(count, device=heads.device).split(on_up_side(count)):
            own = torch.isin(pairs.bridge, side)
            best, own_loss = _choose((start + factors[:, None] * heads)[:, own], val)
            self.strength[side], loss = factors[best], loss + own_loss
        return loss

    def _draw(self) -> Draw | None:
        """What samples the densities that the bridges lead to, unless they are the Gaussians."""

    def _bridge_start(self, x: Tensor) -> Tensor | float:
        """A lone bridge spans the Gaussians' log-ratio. Several lie on either side of it."""
        return self.start(x) if self._count == 1 else 0.0

    def _heads(self, surface: nn.Module, x: Tensor) -> Tensor:
        heads = torch.cat([surface(rows).reshape(len(rows), -1) for rows in chunks(x)])
        return heads[:, : self._count].to(x.dtype)

    def _moments(self, train: Samples) -> Moments:
        up, down = (thinned(side, _FIT_ROWS) for side in train)
        return Moments.of(up, down, self.continuous)

    def _held_out(self, up: Tensor, down: Tensor) -> Pairs:
        """Pairs in which every bridge gets enough rows, and each row is used about equally."""
        count = min(max(len(up), len(down), 1024 * (self._count - 1)), _HELD_OUT_ROWS)
        index = torch.arange(count, device=up.device)
        return self.pairs(up[index % len(up)], down[(index + index // len(up)) % len(down)])


def _read_bridges(ratio: TelescopedRatio, _: object) -> None:
    ratio.use_bridges(int(ratio.bridges))


def chunks(x: Tensor) -> tuple[Tensor, ...]:
    """As many rows at a time as should go through a surface."""
    return x.split(max(1, _CHUNK // max(32, x.shape[1:].numel())))


def _choose(heights: Tensor, val: Samples) -> tuple[int, float]:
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

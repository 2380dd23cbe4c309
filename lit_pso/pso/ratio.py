"""The log-ratio that PSO fits to two samples, as a sum over bridges between them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.tensors import chunks, thinned
from lit_pso.pso.starts.folds import Samples
from lit_pso.pso.starts.gaussians import Moments, quadratic
from lit_pso.pso.starts.waymarks import Draw, Waymarks, on_up_side

_CHUNK = 2**18  # Input numbers that go through the surface at once.
_HELD_OUT_ROWS = 20_000
_FEW_VALUES = 12  # A column with no more values than this is never averaged.
_APART = 0.05  # Samples that Gaussians tell apart with fewer errors need bridges.

Sides = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class RatioSettings:
    """The choices about a ratio's start, which `lit_pso.modules.Ratio` explains."""

    bridges: int | None
    gaussian_start: bool
    folds: int
    trees: int

    def __post_init__(self) -> None:
        require_positive(bridges=self.bridges, folds=self.folds)
        if self.trees < 0:
            raise UserError(f"--model.trees is {self.trees}, and must be 0 or more.")


@dataclass
class RatioRows:
    """The scaled rows on which a ratio is started and calibrated.

    Attributes:
        train: A table's up and down training samples. Images have no start, and so none.
        val: The up and down validation samples.
        fixed: Once worked out, the held-out log-ratios of the parts that training leaves alone.
    """

    train: Samples | None
    val: Sides
    fixed: Tensor | None = None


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
        surface: A network with an output for each bridge.
        features: The number of columns, or 0 for images, which take no start and no mixing.
        bridges: The most bridges that it can use.

    Example:
        >>> TelescopedRatio(nn.Linear(2, 4), 2, bridges=4)(torch.ones(3, 2)).shape
        torch.Size([3])
    """

    folds = 1
    bridges: Tensor
    strength: Tensor
    coefficients: Tensor
    box: Tensor
    continuous: Tensor

    def __init__(self, surface: nn.Module, features: int, bridges: int) -> None:
        super().__init__()
        self.surface, self.features = surface, features
        self.waymarks = Waymarks(features)
        self.register_buffer("bridges", torch.tensor(bridges))
        self.register_load_state_dict_post_hook(_read_buffers)
        self._count = bridges
        self.register_buffer("strength", torch.ones(bridges))
        self.register_buffer("coefficients", torch.zeros(features + 1, features + 1).double())
        self.register_buffer("box", torch.tensor([[-math.inf], [math.inf]]).repeat(1, features))
        self.register_buffer("continuous", torch.ones(features, dtype=torch.uint8))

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
            return x.new_zeros(x.shape[0])
        return torch.cat([quadratic(self.coefficients, rows) for rows in in_chunks(x)])

    def heights(
        self, online: nn.Module, up: Tensor, down: Tensor, kept: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The log-ratios under the network in training, and the points that they are at.

        PSO pushes the first half of them up, and the second half down.

        Args:
            online: The network of which `surface` is the running average.
            up: N up samples.
            down: N down samples.
            kept: Their (2 N, folds) weights in each replica.
        """
        pairs = self.pairs(up, down)
        return self._bridge_start(pairs.x) + pairs.pick(self._heads(online, pairs.x)), pairs.x

    def probed(self, online: nn.Module) -> nn.Module:
        """A network with one output, which the log-ratio adds to `start`."""
        return _Total(online, self._count)

    def pairs(self, up: Tensor, down: Tensor) -> Pairs:
        """Share N up and N down samples among the bridges, and mix them into both ends of each."""
        count = self._count
        bridge = torch.arange(len(up), device=up.device) * count // len(up)
        if count == 1:
            return Pairs(torch.cat([up, down]), bridge.repeat(2))
        ends = self.waymarks(up, down, bridge, count, self.continuous > 0, self._draw())
        return Pairs(ends, bridge.repeat(2))

    @property
    def is_bridged(self) -> bool:
        """Whether it uses several bridges."""
        return self._count > 1

    def use_bridges(self, count: int) -> None:
        """Set the number of bridges in use."""
        self.bridges.fill_(count)
        self.read_buffers()

    def read_buffers(self) -> None:
        """Copy the buffers that decide what is computed, so that no call waits for the device."""
        self._count = int(self.bridges)

    @torch.no_grad()
    def fit(self, rows: RatioRows, settings: RatioSettings) -> None:
        """Choose the number of bridges, and the Gaussians that do best on the validation rows."""
        if rows.train is None:
            return
        moments = self._survey(rows.train)
        up, down = (thinned(side, _HELD_OUT_ROWS) for side in rows.val)
        form = moments.log_ratio()
        wrong = quadratic(form, up) <= 0, quadratic(form, down) >= 0
        if settings.bridges is None and sum(side.float().mean() for side in wrong) / 2 >= _APART:
            self.use_bridges(1)
        if self.is_bridged:
            val = [up * self.continuous, down * self.continuous]
            self.coefficients.copy_(self.waymarks.fit(moments, val))
        elif settings.gaussian_start:
            starts, x = moments.starts(), self._held_out(*rows.val).x
            heights = torch.stack([quadratic(start, x) for start in starts])
            self.coefficients.copy_(starts[_choose(heights, rows.val)[0]])

    @torch.no_grad()
    def calibrate(self, rows: RatioRows) -> float:
        """Fit the scale of each side's bridges to held-out rows, and give their logistic loss."""
        self._widen_box(rows.train)
        count, pairs, loss = self._count, self._held_out(*rows.val), 0.0
        start, heads = self._bridge_start(pairs.x), pairs.pick(self._heads(self.surface, pairs.x))
        # A bridge is judged between its waymarks but used far beyond them, so it is never enlarged.
        factors = torch.arange(12 if count == 1 else 11, device=heads.device).to(heads) / 10
        for side in torch.arange(count, device=heads.device).split(on_up_side(count)):
            own = torch.isin(pairs.bridge, side)
            best, own_loss = _choose((start + factors[:, None] * heads)[:, own], rows.val)
            self.strength[side], loss = factors[best], loss + own_loss
        return loss

    def _survey(self, samples: Samples) -> Moments:
        """Note the samples' box and which columns have few values, and give the others' moments."""
        up, down = samples
        self.box.copy_(_box(samples))
        some = thinned(torch.cat([up.x, down.x]), 10_000).sort(0).values
        self.continuous.copy_((some.diff(dim=0) != 0).sum(0) >= _FEW_VALUES)
        return Moments.of(up.x, down.x, self.continuous, (up.weight, down.weight))

    def _widen_box(self, samples: Samples | None) -> None:
        """A later fit's rows may lie beyond the first one's."""
        if samples:
            low, high = _box(samples)
            self.box.copy_(torch.stack([self.box[0].minimum(low), self.box[1].maximum(high)]))

    def _draw(self) -> Draw | None:
        """What samples the densities that the bridges lead to, unless they are the Gaussians."""

    def _bridge_start(self, x: Tensor) -> Tensor | float:
        """A lone bridge spans the Gaussians' log-ratio. Several lie on either side of it."""
        return self.start(x) if self._count == 1 else 0.0

    def _heads(self, surface: nn.Module, x: Tensor) -> Tensor:
        heads = torch.cat([surface(rows).reshape(rows.shape[0], -1) for rows in in_chunks(x)])
        return heads[:, : self._count].to(x.dtype)

    def _held_out(self, up: Tensor, down: Tensor) -> Pairs:
        """Pairs in which every bridge gets enough rows, and each row is used about equally."""
        count = min(max(len(up), len(down), 1024 * (self._count - 1)), _HELD_OUT_ROWS)
        index = torch.arange(count, device=up.device)
        return self.pairs(up[index % len(up)], down[(index + index // len(up)) % len(down)])


class _Total(nn.Module):
    """The sum of a surface's outputs over the bridges in use."""

    def __init__(self, surface: nn.Module, bridges: int) -> None:
        super().__init__()
        self.surface, self.bridges = surface, bridges

    def forward(self, x: Tensor) -> Tensor:
        return self.surface(x).reshape(len(x), -1)[:, : self.bridges].sum(1)


def _read_buffers(ratio: TelescopedRatio, _: object) -> None:
    ratio.read_buffers()


def _box(samples: Samples) -> Tensor:
    low, high = torch.cat([side.x for side in samples]).aminmax(dim=0)
    return torch.stack([low - 0.1 * (high - low), high + 0.1 * (high - low)])


def in_chunks(x: Tensor) -> tuple[Tensor, ...]:
    """As many rows at a time as should go through a surface."""
    return chunks(x, max(1, _CHUNK // max(32, x.shape[1:].numel())))


def _choose(heights: Tensor, val: Sides) -> tuple[int, float]:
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

"""A surface of splines along learnt directions, beside a network for what they miss."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.optim import Optimizer

from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.precision import without_autocast
from lit_pso.core.ranges import blunted
from lit_pso.core.tensors import thinned
from lit_pso.core.unmixing import independent_directions
from lit_pso.nets.layers import with_outputs
from lit_pso.nets.surfaces import DenseSurface

_FITTED_CELLS = 4_000_000
_COARSE = 128  # A spline with more pieces is fine: it moves at half the rate, and shrinks.
_SMALL = 0.1  # A knot this large shrinks half as fast as a tiny one, so that edges stay sharp.
_MARGIN = 0.05  # How far the splines reach past the data, as a share of its range.


class NarrowSurface(DenseSurface):
    """A `DenseSurface` so small that it costs no more than the splines beside it."""

    def __init__(self, in_features: int, width: int = 32, depth: int = 2) -> None:
        super().__init__(in_features, width, depth)


class SplineSurface(nn.Module):
    """f(x) = sum over directions w of g_w(w . x), plus a network.

    Each g_w is a sum of piecewise-linear splines at several resolutions, which gives the model
    kernel several bandwidths. Coarse splines move fast, and fine ones draw the edges. Most fine
    knots see only noise, so they are shrunk to zero unless the force on them persists. The surface
    starts at zero, and the splines are flat beyond the data.

    Our PSO models call `fit` and `shrink_after` themselves. In a loop of your own, call both.

    Args:
        in_features: The dimension d of a point.
        directions: The least number of directions. They start as the d independent components of
            the data. Any more start along the axes, and then at random.
        pieces: The number of pieces at each resolution. Each must divide the next.
        network: Makes the network. It takes the splines' values beside the independent components,
            and so it can combine their edges. None leaves it out.
        network_rate: A factor on the network's output, which slows it beside the splines.
        turning_rate: The same for the directions' changes. A small turn moves every edge.
        shrinkage: How far each step pulls a fine knot to zero, as a share of the learning rate.

    Example:
        >>> SplineSurface(2)(torch.ones(3, 2)).tolist()
        [0.0, 0.0, 0.0]
    """

    mean: Tensor
    unmixing: Tensor
    start: Tensor
    low: Tensor
    span: Tensor

    def __init__(
        self,
        in_features: int,
        directions: int = 16,
        pieces: Sequence[int] = (8, 32, 128, 512, 2048),
        network: Callable[[int], nn.Module] | None = NarrowSurface,
        network_rate: float = 0.1,
        turning_rate: float = 0.002,
        shrinkage: float = 0.15,
    ) -> None:
        super().__init__()
        require_positive(pieces=min(pieces, default=0), shrinkage=shrinkage or None)
        if any(finer % coarser for coarser, finer in pairwise(pieces)):
            raise UserError(f"Each of the pieces {list(pieces)} must divide the next.")
        d, count = in_features, max(in_features, directions)
        self.pieces, self.shrinkage = list(pieces), shrinkage
        self.network_rate, self.turning_rate = network_rate, turning_rate
        self.knots = nn.ParameterList(torch.zeros(count, each + 1) for each in pieces)
        self.turn = nn.Parameter(torch.zeros(d, count))
        self.network = network and with_outputs(network(count + d), 1, zero=True)
        start = torch.cat([torch.eye(d), normalize(torch.randn(d, count - d), dim=0)], 1)
        self.register_buffer("mean", torch.zeros(d))
        self.register_buffer("unmixing", torch.eye(d))
        self.register_buffer("start", start)
        self.register_buffer("low", torch.full((count,), -5.0))
        self.register_buffer("span", torch.full((count,), 10.0))

    @without_autocast
    @torch.no_grad()
    def fit(self, x: Tensor) -> None:
        """Choose the first directions, and each one's range, for these (N, d) points."""
        d, x = x.shape[1], thinned(x, _FITTED_CELLS // x.shape[1])
        std = x.std(0, correction=0)
        std = std.where(std > 0, 1)
        unmixing = independent_directions((x - self.mean.copy_(x.mean(0))) / std)
        self.unmixing.copy_(unmixing / std[:, None])
        axes = self.start[:, d : 2 * d]
        axes.copy_(normalize(unmixing.inverse(), dim=0)[:, : axes.shape[1]])
        low, high = (self.start.T @ self._sources(x)).aminmax(dim=1)
        # The ends are rounded, or else a checkpoint would give away the extreme rows' values.
        margin = _MARGIN * (high - low).clamp_min(1e-3)
        self.low.copy_(blunted(low - margin, margin))
        self.span.copy_(blunted(high + margin, margin) - self.low)

    def shrink_after(self, optimizer: Optimizer) -> None:
        """Follow each of an optimiser's steps by pulling the fine knots towards zero.

        It is the proximal step of a log penalty, which spares the large knots that make an edge.
        Adam divides a gradient by its noise. So under it, a fine knot stays near zero unless its
        mean force exceeds `shrinkage` times the noise of one batch.
        """
        fine = [knots for knots in self.knots if knots.shape[1] > _COARSE + 1]

        @torch.no_grad()
        def shrink(optimizer: Optimizer, *_: Any) -> None:
            for knots in (knots for knots in fine if knots.grad is not None):
                pull = self.shrinkage * optimizer.param_groups[0]["lr"] / (1 + knots.abs() / _SMALL)
                knots.sub_(knots.clamp(-pull, pull))

        optimizer.register_step_post_hook(shrink)

    def forward(self, x: Tensor) -> Tensor:
        values = self._splines(sources := self._sources(x))
        if self.network is None:
            return values.sum(0)
        rest = self.network_rate * self.network(torch.cat([values, sources]).T)
        return (values.sum(0)[:, None] + torch.column_stack([rest])).squeeze(1)

    @without_autocast  # Half precision cannot tell a thousand pieces apart.
    def _sources(self, x: Tensor) -> Tensor:
        """The (d, N) independent components."""
        return torch.addmm(-(self.mean @ self.unmixing)[:, None], self.unmixing.T, x.T)

    @without_autocast
    def _splines(self, sources: Tensor) -> Tensor:
        """The (directions, N) values g_w(w . x)."""
        most, table = self.pieces[-1], torch.zeros_like(self.knots[0])
        for knots, pieces in zip(self.knots, self.pieces, strict=True):
            table = _refined(table, pieces).add(knots, alpha=0.5 if pieces > _COARSE else 1)
        scale = most / self.span
        directions = self.start + self.turning_rate * self.turn
        places = torch.addmm(-(self.low * scale)[:, None], (directions * scale).T, sources)
        places = places.clamp(0, most - 0.5)
        left = places.detach().nan_to_num().long()
        return table.gather(1, left).addcmul(table.diff().gather(1, left), places.frac())


def _refined(table: Tensor, pieces: int) -> Tensor:
    """The same splines on more knots. CUDA has no deterministic gradient for `interpolate`."""
    each = pieces // (table.shape[1] - 1)
    shares = torch.arange(each, dtype=table.dtype, device=table.device) / each
    inner = table[:, :-1, None].addcmul(table.diff()[..., None], shares)
    return torch.cat([inner.flatten(1), table[:, -1:]], 1)


def splines_in(net: nn.Module) -> list[SplineSurface]:
    """The spline surfaces that a network holds, itself included."""
    return [part for part in net.modules() if isinstance(part, SplineSurface)]


@torch.no_grad()
def fit_splines(net: nn.Module, x: Tensor) -> None:
    """Fit each spline surface in a network to what reaches it from these points."""
    with ExitStack() as hooks:
        for splines in splines_in(net):
            hooks.enter_context(splines.register_forward_pre_hook(lambda own, at: own.fit(*at)))
        net(thinned(x, _FITTED_CELLS // x[0].numel()))

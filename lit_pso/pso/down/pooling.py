"""A surface that is linear in a few fixed features, which held-out points are enough to fit."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from lit_pso.core.precision import without_autocast
from lit_pso.core.solvers import cautious_choice
from lit_pso.core.tensors import register_optional
from lit_pso.pso.down.neighbours import Neighbours

_VETOES = 2.0, 10.0  # In nats below the down density: how far down an expert counts.
_FOLDS, _ITERATIONS, _RIDGE = 4, 12, 4.0
_COSTS = 0.01, 0.05  # The nats that the experts must add, and the experts with the neighbours.
_LEAST_EFFICIENCY = 0.1
_LEAST_ABOVE = 4  # So many down samples reach the ceiling, so that no mass hides above them.


class Components(NamedTuple):
    """The log-probabilities of N points under a fitted density's components.

    Attributes:
        x: The (N, d) points.
        tilt: The (N,) heights of the network.
        log_down: The (N,) log-densities under the down density.
        experts: The (N, K) log-densities under the densities that it averages.
    """

    x: Tensor
    tilt: Tensor
    log_down: Tensor
    experts: Tensor


class PooledSurface(nn.Module):
    """d = w . (the network's tilt, the experts' log-densities, distances to training points).

    A down density was fitted to the training points, so they hide much of what it misses. And it
    averages its experts, so it has mass wherever any one of them errs. Their product does not, but
    needs a normaliser, which down samples give. Held-out points push this surface up and down
    samples push it down, by the importance-sampling instance, which maximises the likelihood.

    Attributes:
        weights: The factors on the features. Empty unless they gain by cross-validation.
        ranges: The (2, features) least and greatest values among down samples. Others are clamped.
        ceiling: The greatest height, which keeps the normaliser steady and sampling quick.
    """

    weights: Tensor
    ranges: Tensor
    ceiling: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.neighbours = Neighbours()
        for name in ("weights", "ranges", "ceiling"):
            register_optional(self, name)

    @without_autocast
    def forward(self, at: Components) -> Tensor:
        features = self._features(at).clamp(*self.ranges.double())
        return (features @ self.weights.double()).clamp_max(self.ceiling).to(at.x.dtype)

    @without_autocast
    @torch.no_grad()
    def fit(self, train: Tensor, val: Components, down: Components) -> None:
        """Take the features that gain most on `val`, if any do. Only neighbours keep `train`."""
        self.neighbours.fit(train)
        at_down = self._features(down)
        ranges = torch.stack(at_down.aminmax(dim=0))
        at_val, scale = self._features(val).clamp(*ranges), at_down.std(0).clamp_min(1e-6)
        at_val, at_down = at_val / scale, at_down / scale
        sizes = [2 + len(_VETOES) * val.experts.shape[1], len(scale)]
        alone = _log_tilt(val.tilt.double(), down.tilt.double())
        losses = [
            alone + cost - _cross_validated(at_val[:, :size], at_down[:, :size])
            for size, cost in zip(sizes, _COSTS, strict=True)
        ]
        choice = int(cautious_choice(torch.stack([0 * alone, *losses]), errors=1)[1])
        size = [0, *sizes][choice]
        if choice < 2:
            self.neighbours.fit(train[:0])
        weights = _balance(at_val[:, :size], at_down[:, :size]) if size else scale[:0]
        self.weights, self.ranges = weights / scale[:size], ranges[:, :size].clone()
        self.ceiling = _ceiling(at_down[:, :size] @ weights)

    def _features(self, at: Components) -> Tensor:
        below = at.experts.double() - at.log_down[:, None]
        vetoes = [softplus(below + depth) for depth in _VETOES]
        heights = torch.stack([at.tilt, at.log_down], 1)
        return torch.cat([heights, *vetoes, self.neighbours(at.x)], 1).double()


def _log_tilt(up: Tensor, down: Tensor) -> Tensor:
    """Heights less log Z, given the heights of down samples."""
    return up - down.logsumexp(0) + math.log(len(down))


def _balance(up: Tensor, down: Tensor) -> Tensor:
    """The weights at which the up features' mean is that of the reweighted down features."""
    weights, goal, ridge = torch.zeros_like(up[0]), up.mean(0), _RIDGE / len(up)
    lengths = up.new_tensor([1, 0.5, 0.25, 0.1, 0])[:, None]
    for _ in range(_ITERATIONS):
        share = (down @ weights).softmax(0)
        centred = down - (mean := share @ down)
        curvature = centred.T * share @ centred + ridge * torch.ones_like(weights).diag()
        step = torch.linalg.solve(curvature, goal - mean - ridge * weights)
        tried = weights + lengths * step
        gains = tried @ goal - (tried @ down.T).logsumexp(1) - ridge * tried.square().sum(1) / 2
        weights = tried[gains.argmax()]
        if step.abs().max() < 1e-3:
            break
    return weights


def _cross_validated(up: Tensor, down: Tensor) -> Tensor:
    """Each up point's gain in log-density, under weights that were fitted without it."""
    fold, gains = torch.arange(len(up), device=up.device) % _FOLDS, torch.zeros_like(up[:, 0])
    for index in range(_FOLDS if len(up) >= 2 * _FOLDS else 0):
        weights = _balance(up[fold != index], down)
        ceiling = _ceiling(heights := down @ weights)
        own = up[fold == index] @ weights
        gains[fold == index] = _log_tilt(own.clamp_max(ceiling), heights.clamp_max(ceiling))
    return gains


def _ceiling(heights: Tensor) -> Tensor:
    """The highest cap on down samples' heights that leaves them efficient enough."""
    ranked, above = heights.sort(descending=True).values, _LEAST_ABOVE
    while 2 * above < len(ranked):
        shares = ranked.clamp_max(ranked[above]).softmax(0)
        if 1 / (shares @ shares) > _LEAST_EFFICIENCY * len(shares):
            break
        above *= 2
    return ranked[above].clone()

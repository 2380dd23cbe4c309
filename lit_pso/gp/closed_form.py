"""The best q for a Gaussian likelihood, from one pass over the data."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import torch
from gpytorch.models import ApproximateGP
from torch import Tensor

from lit_pso.core.precision import full_precision
from lit_pso.gp.blocks import Block, BlockVariationalDistribution, Projection
from lit_pso.gp.linalg import add_diagonal, cholesky, log_determinant, times_inverse_root

__all__ = ["Statistics", "collapsed_bound", "fit_closed_form"]

# F F' is summed in strips of this many rows, each ending at the diagonal, which halves the work.
_STRIP = 256


class Statistics(NamedTuple):
    """The sums over rows that the best q depends on, in float64.

    With F = [A; B; ...], noise variance s2 and P = I + F F' / s2, the best mean is
    P^-1 F y / s2, and each block's best covariance is the inverse of its own block of P. Sums
    over parts of the data add up, so ranks can all-reduce them.

    Attributes:
        gram: F F', with shape (M, M). Only its lower triangle is meaningful.
        correlation: F y, with the prior's mean taken from y, with shape (..., M).
    """

    gram: Tensor
    correlation: Tensor

    @classmethod
    def zeros(cls, q: BlockVariationalDistribution) -> Self:
        """Return the sums over no rows."""
        correlation = torch.zeros(q.shape(), dtype=torch.float64, device=q.device)
        return cls(correlation.new_zeros(q.num_inducing_points, q.num_inducing_points), correlation)

    @full_precision
    def add(self, projection: Projection, y: Tensor, weight: Tensor | None = None) -> None:
        """Add N rows, in place. y is (N,) or (N, C), and a row's noise variance is s2 / weight."""
        features, errors = torch.cat(projection.features), centred(y, projection.prior_mean)
        if weight is not None:
            features, errors = features * weight.sqrt().to(features), errors * weight.sqrt()
        self.correlation.add_(errors.to(features) @ features.T)
        for start in range(0, len(features), _STRIP):
            stop = start + _STRIP
            self.gram[start:stop, :stop].add_(features[start:stop] @ features[:stop].T)

    @torch.no_grad()
    @full_precision
    def solve(self, q: BlockVariationalDistribution, noise: Tensor | float) -> None:
        """Set q to the best one for these rows, given one noise variance or one for each output."""
        noise = self._variances(noise)
        means = self._best_mean(noise).split(q.sizes, dim=-1)
        for (block, precision), mean in zip(self._precisions(q, noise), means, strict=True):
            block.mean.copy_(mean)
            if block.root is not None:
                identity = torch.diag(precision.new_ones(precision.shape[-1]))
                block.root.copy_(times_inverse_root(identity, precision))

    def _variances(self, noise: Tensor | float) -> Tensor:
        """Return the noise as a scalar if there is one variance, else with shape (C,)."""
        return torch.as_tensor(noise, dtype=torch.float64, device=self.gram.device).squeeze()

    def _best_mean(self, noise: Tensor) -> Tensor:
        """Return P^-1 F y / s2, with one factorisation for each noise variance."""
        gram = _symmetric(self.gram)
        groups = self.correlation.reshape(noise.numel(), -1, len(gram))
        means = [
            torch.cholesky_solve(group.T, cholesky(gram, variance)).T
            for group, variance in zip(groups, noise.reshape(-1), strict=True)
        ]
        return torch.cat(means).reshape(self.correlation.shape)

    def _precisions(
        self, q: BlockVariationalDistribution, noise: Tensor
    ) -> Iterator[tuple[Block, Tensor]]:
        """Yield each block with its part of P, averaged over outputs that share a covariance."""
        start = 0
        for block, size in zip(q.blocks, q.sizes, strict=True):
            gram = _symmetric(self.gram[start : start + size, start : start + size])
            own = block.root is not None and block.root.dim() > 2
            weight = 1 / noise if own else (1 / noise).mean()
            yield block, add_diagonal(gram * weight[..., None, None], 1.0)
            start += size


def _symmetric(lower: Tensor) -> Tensor:
    return lower.tril() + lower.tril(-1).T


def centred(y: Tensor, mean: Tensor) -> Tensor:
    """Turn targets of shape (N,) or (N, C) into differences from the mean, of shape (..., N)."""
    return y.movedim(0, -1) - mean


def residual_penalty(residual: Tensor, noise: Tensor, tighter: bool) -> Tensor:
    """Return each row's price for the variance r that the inducing points miss.

    It is r / (2 s2), or log(1 + r / s2) / 2 in the tighter bound (Titsias, 2025; Bui, Ashman and
    Turner, 2025).
    """
    ratio = residual / noise
    return (ratio.log1p() if tighter else ratio) / 2


@torch.no_grad()
def fit_closed_form(
    model: ApproximateGP, x: Tensor, y: Tensor, noise: Tensor | float, batch_size: int = 1024
) -> None:
    """Set a model's q to the best one for a Gaussian likelihood, in one pass over the rows.

    Args:
        model: A GP on `SolveVariationalStrategy`, with one kernel for all its outputs.
        x: The inputs, with shape (N, D).
        y: The targets, with shape (N,) or (N, C).
        noise: The noise variance s2: one, or one for each output.
        batch_size: How many rows are in memory at once.

    Example:
        >>> from gpytorch.kernels import RBFKernel
        >>> from lit_pso.gp import SparseGP
        >>> x = torch.linspace(-3, 3, 100)[:, None]
        >>> model = SparseGP(RBFKernel(), [x[::10], x[5::10]])
        >>> fit_closed_form(model, x, x[:, 0].sin(), noise=1e-3)
        >>> round(model(torch.tensor([[math.pi / 2]])).mean.item(), 2)
        1.0
    """
    strategy = model.variational_strategy
    statistics = Statistics.zeros(strategy.q)
    for inputs, targets in zip(x.split(batch_size), y.split(batch_size), strict=True):
        statistics.add(strategy.project(inputs), targets)
    statistics.solve(strategy.q, noise)


@full_precision
def collapsed_bound(
    model: ApproximateGP, x: Tensor, y: Tensor, noise: Tensor | float, tighter: bool = False
) -> Tensor:
    """Return the ELBO at the best q, summed over rows and outputs. The model's own q is unused.

        -N/2 log(2 pi s2) - (y'y - y'F' P^-1 F y / s2) / (2 s2) - sum r / (2 s2)
            - (log det Puu + log det Pvv + ...) / 2

    With one block this is the bound of Titsias (2009). A block whose covariance is held at the
    prior pays tr(Pvv - I) in place of log det Pvv. The bound is differentiable in the kernel, the
    points and the noise.

    Args:
        model: A GP on `SolveVariationalStrategy`, with one kernel for all its outputs.
        x: All the inputs, with shape (N, D).
        y: The targets, with shape (N,) or (N, C).
        noise: The noise variance s2: one, or one for each output.
        tighter: Whether to charge log(1 + r / s2) / 2 in place of r / (2 s2).
    """
    strategy = model.variational_strategy
    projection, statistics = strategy.project(x), Statistics.zeros(strategy.q)
    statistics.add(projection, y)
    noise = statistics._variances(noise)
    explained = (statistics.correlation * statistics._best_mean(noise)).sum(-1)
    misfit = centred(y, projection.prior_mean).square().sum(-1) - explained
    bound = -(len(x) * (2 * math.pi * noise).log() + misfit / noise) / 2
    bound = bound - residual_penalty(projection.residual, noise[..., None], tighter).sum(-1)
    for block, precision in statistics._precisions(strategy.q, noise):
        if block.root is None:
            bound = bound - (precision.diagonal() - 1).sum() / 2
        else:
            bound = bound - log_determinant(cholesky(precision)) / 2
    return bound.sum()

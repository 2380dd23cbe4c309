"""Pairs of distributions whose log-ratio is known."""

import math

import torch
from torch import Tensor
from torch.distributions import (
    Categorical,
    Distribution,
    Independent,
    Laplace,
    MixtureSameFamily,
    MultivariateNormal,
    Normal,
    StudentT,
)

Pair = tuple[Distribution, Distribution]


def _standard(d: int) -> Distribution:
    return MultivariateNormal(torch.zeros(d), torch.eye(d))


def _modes(means: Tensor, width: float) -> Distribution:
    parts = Independent(Normal(means, width), 1)
    return MixtureSameFamily(Categorical(torch.ones(len(means))), parts)


def shifted(d: int, kl: float) -> Pair:
    """Unit Gaussians whose means are so far apart as to give this KL."""
    return MultivariateNormal(torch.full((d,), math.sqrt(2 * kl / d)), torch.eye(d)), _standard(d)


def gaussians(d: int) -> Pair:
    """Gaussians that differ in mean, scale and correlation."""
    covariance = 0.7 * 0.3 ** (torch.arange(d) - torch.arange(d)[:, None]).abs()
    return MultivariateNormal(torch.full((d,), 0.3), covariance), _standard(d)


def mixture(d: int, radius: float = 1.5) -> Pair:
    """Four narrower Gaussians against one."""
    directions = torch.randn(4, d, generator=torch.Generator().manual_seed(d))
    return _modes(radius * directions / directions.norm(dim=1, keepdim=True), 0.75), _standard(d)


def narrow_modes(d: int) -> Pair:
    """Thirty narrow Gaussians inside one, which no mean or covariance tells from it."""
    means = torch.randn(30, d, generator=torch.Generator().manual_seed(d))
    return _modes(means, 0.15), _standard(d)


def laplace(d: int, shift: float) -> Pair:
    """Laplace's distribution, shifted against itself."""
    up, down = (Independent(Laplace(torch.full((d,), mean), 1.0), 1) for mean in (shift, 0.0))
    return up, down


def heavy_tailed(d: int) -> Pair:
    """Student's t with four degrees of freedom, shifted and narrowed against itself."""
    up, down = StudentT(4, torch.full((d,), 0.3), 0.8), StudentT(4, torch.zeros(d))
    return Independent(up, 1), Independent(down, 1)


def log_ratio(pair: Pair, x: Tensor) -> Tensor:
    """The true log-ratios."""
    truth: Tensor = pair[0].log_prob(x) - pair[1].log_prob(x)
    return truth


def dependent_gaussians(rows: int, nats: float, d: int = 10) -> tuple[Tensor, Tensor]:
    """Two groups of d columns, correlated pair by pair to the given mutual information."""
    correlation = math.sqrt(1 - math.exp(-2 * nats / d))
    x, noise = torch.randn(2, rows, d)
    return x, correlation * x + math.sqrt(1 - correlation**2) * noise

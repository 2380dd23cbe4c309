"""Pairs of distributions whose log-ratio is known."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import (
    Categorical,
    Distribution,
    Gamma,
    Independent,
    Laplace,
    LogNormal,
    MixtureSameFamily,
    MultivariateNormal,
    Normal,
    StudentT,
    Uniform,
)

from lit_pso.core.seeding import seeded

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


class _Tilted(Distribution):
    """A distribution's density times a function from 0 to 1, normalised by Monte Carlo."""

    def __init__(self, base: Distribution, tilt: Callable[[Tensor], Tensor]) -> None:
        super().__init__(validate_args=False)
        self.base, self.tilt = base, tilt
        with seeded(torch.device("cpu"), "tilt"):
            self.mass = tilt(base.sample((400_000,))).mean()

    def sample(self, sample_shape: Any = ()) -> Tensor:
        x = self.base.sample((int(2 * sample_shape[0] / self.mass) + 100,))
        return x[torch.rand(len(x)) < self.tilt(x)][: sample_shape[0]]

    def log_prob(self, value: Tensor) -> Tensor:
        return torch.as_tensor(self.base.log_prob(value) + (self.tilt(value) / self.mass).log())


def _cube(d: int) -> Distribution:
    return Independent(Uniform(torch.zeros(d), torch.ones(d)), 1)


def checkerboard(d: int, cells: int = 4) -> Pair:
    """A cube whose first two columns are four times as dense on the black squares, against one."""
    return _Tilted(_cube(d), lambda x: 1 - 0.75 * ((cells * x[:, :2]).floor().sum(1) % 2)), _cube(d)


def ripples(d: int) -> Pair:
    """A cube tilted by a wave along its diagonal and by a product of two columns, against one."""

    def tilt(x: Tensor) -> Tensor:
        z = 12**0.5 * (x - 0.5)
        return (2 * (2 * z.sum(1) / d**0.5).sin() + z[:, 0] * z[:, 1]).sigmoid()

    return _Tilted(_cube(d), tilt), _cube(d)


def skewed(d: int) -> Pair:
    """Gamma columns of three shapes, against exponential ones."""
    shapes = torch.tensor([2.0, 1.0, 1.4]).repeat(d)[:d]
    return Independent(Gamma(shapes, shapes), 1), Independent(Gamma(torch.ones(d), 1.0), 1)


def rules(d: int) -> Pair:
    """Log-normal columns, of whose rows some thresholds keep more or fewer, against all rows."""

    def tilt(x: Tensor) -> Tensor:
        a, b, c = x.T[:3]
        return (1.5 * ((a > 1) & (b < 1.5)) + 1.0 * (c > 2) - 2.5).exp()

    base = Independent(LogNormal(torch.zeros(d), 1.0), 1)
    return _Tilted(base, tilt), base


def wavy(rows: int, frequency: float = 2.0, noise: float = 0.3) -> tuple[Tensor, Tensor, float]:
    """A normal column, its sine plus noise, and their mutual information by quadrature."""
    x = torch.randn(rows, 1)
    y = (frequency * x).sin() + noise * torch.randn_like(x)
    grid = Normal(0.0, 1.0).icdf((torch.arange(2000) + 0.5) / 2000)
    values = torch.linspace(-1 - 6 * noise, 1 + 6 * noise, 2001)
    density = Normal((frequency * grid).sin(), noise).log_prob(values[:, None]).exp().mean(1)
    entropy = torch.trapezoid(torch.special.entr(density), values)
    return x[:rows], y[:rows], float(entropy - Normal(0.0, noise).entropy())


def log_ratio(pair: Pair, x: Tensor) -> Tensor:
    """The true log-ratios."""
    truth: Tensor = pair[0].log_prob(x) - pair[1].log_prob(x)
    return truth


def dependent_gaussians(rows: int, nats: float, d: int = 10) -> tuple[Tensor, Tensor]:
    """Two groups of d columns, correlated pair by pair to the given mutual information."""
    correlation = math.sqrt(1 - math.exp(-2 * nats / d))
    x, noise = torch.randn(2, rows, d)
    return x, correlation * x + math.sqrt(1 - correlation**2) * noise

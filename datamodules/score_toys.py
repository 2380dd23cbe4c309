"""Smooth toy densities, whose true score is the gradient of their `log_prob`."""

import math
from typing import Any

import torch
from torch import Tensor

from datamodules.toys import RoundGaussians, ToyDensity
from lit_pso.core.errors import require_positive
from lit_pso.core.seeding import generator


class Grid(RoundGaussians):
    """d unit Gaussians at random vertices of the unit cube (Sutherland et al., 2018).

    Args:
        features: The dimension d.
    """

    frozen = ToyDensity.frozen | {"features"}

    def __init__(self, features: int = 8, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive(features=features)
        self.features = features

    def components(self) -> tuple[Tensor, Tensor]:
        shape, noise = (self.features, self.features), generator(self.seed, "vertices")
        means = torch.randint(2, shape, generator=noise, device="cpu").double()
        return means, means.new_ones(len(means))


class OneArmSpiral(RoundGaussians):
    """(2 t cos t - 2, 2 t sin t) plus noise of standard deviation 1 / e, for t in (3, 15)."""

    def components(self) -> tuple[Tensor, Tensor]:
        t = torch.linspace(3, 15, 1500, dtype=torch.float64, device="cpu")
        means = torch.stack([2 * t * t.cos() - 2, 2 * t * t.sin()], 1)
        return means, torch.full_like(t, 1 / math.e)


class Banana(ToyDensity):
    """A curved density: x0 is standard normal, and x1 is (x0^2 + standard normal noise) / 2.

    Example:
        >>> Banana().log_prob(torch.zeros(1, 2))
        tensor([-1.1447])
    """

    features = 2

    def sample(self, count: int, noise: torch.Generator) -> Tensor:
        along, across = torch.randn(2, count, generator=noise, dtype=torch.float64)
        return torch.stack([along, (along**2 + across) / 2], 1)

    def log_prob(self, x: Tensor) -> Tensor:
        along, across = x[:, 0], 2 * x[:, 1] - x[:, 0] ** 2
        return -(along**2 + across**2) / 2 - math.log(math.pi)

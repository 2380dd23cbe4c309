"""Smooth toy densities, whose true score is the gradient of their `log_prob`."""

import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from datamodules.toys import ToyDensity
from lit_pso.errors import require_positive
from lit_pso.score.gram import square_distances
from lit_pso.seeding import generator


class _RoundMixture(ToyDensity):
    """An equal mixture of round Gaussians of one width."""

    std: float

    @abstractmethod
    def means(self) -> Tensor:
        """The (components, features) centres, in float64."""

    def sample(self, count: int, noise: torch.Generator) -> Tensor:
        means = self.means()
        chosen = torch.randint(len(means), (count,), generator=noise)
        return torch.normal(means[chosen], self.std, generator=noise)

    def log_prob(self, x: Tensor) -> Tensor:
        each = -square_distances(x, self.means().to(x)) / (2 * self.std**2)
        volume = self.features / 2 * math.log(2 * math.pi * self.std**2)
        return each.logsumexp(1) - math.log(each.shape[1]) - volume


class Grid(_RoundMixture):
    """d unit Gaussians at random vertices of the unit cube (Sutherland et al., 2018).

    Args:
        features: The dimension d.
    """

    frozen = ToyDensity.frozen | {"features"}
    std = 1.0

    def __init__(self, features: int = 8, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive(features=features)
        self.features = features

    def means(self) -> Tensor:
        shape, noise = (self.features, self.features), generator(self.seed, "vertices")
        return torch.randint(2, shape, generator=noise, device="cpu").double()


class OneArmSpiral(_RoundMixture):
    """(2 t cos t - 2, 2 t sin t) plus noise of standard deviation 1 / e, for t in (3, 15)."""

    features = 2
    std = 1 / math.e

    def means(self) -> Tensor:
        t = torch.linspace(3, 15, 1500, dtype=torch.float64, device="cpu")
        return torch.stack([2 * t * t.cos() - 2, 2 * t * t.sin()], 1)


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

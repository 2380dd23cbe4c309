"""Down densities: what they must offer, and the two that are fitted in closed form."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from lit_pso.core.phase import Phase
from lit_pso.core.precision import without_autocast


class DownDensity(nn.Module, ABC):
    """A normalised density P^D that can be sampled, on standardised (N, d) points.

    Args:
        features: The dimension d.

    Attributes:
        experts: The number of fitted densities that it averages.
    """

    experts = 1

    def __init__(self, features: int) -> None:
        super().__init__()
        self.features = features

    @abstractmethod
    def log_prob(self, x: Tensor) -> Tensor:
        """The (N,) log-densities, differentiable in `x`."""

    def with_experts(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The (N,) log-densities, and the (N, experts) ones under those that it averages."""
        return (log_prob := self.log_prob(x)), log_prob[:, None]

    @abstractmethod
    def sample(self, count: int) -> Tensor:
        """Draw (count, d) independent points."""

    @abstractmethod
    def phases(self, train: Tensor, val: Tensor) -> list[Phase]:
        """The phases that fit it to these points. Their steps get batches of training points."""


class Box(DownDensity):
    """The uniform density on a box around the data.

    It is zero outside, so a density built on it scores a point out there as impossible.

    Args:
        features: The dimension d.
        margin: How far the box reaches past the data on each side, as a share of their range.

    Example:
        >>> Box(2).log_prob(torch.tensor([[0.5, 0.5], [0.5, 9.0]]))
        tensor([-0., -inf])
    """

    low: Tensor
    width: Tensor

    def __init__(self, features: int, margin: float = 0.1) -> None:
        super().__init__(features)
        self.margin = margin
        self.register_buffer("low", torch.zeros(features))
        self.register_buffer("width", torch.ones(features))

    def log_prob(self, x: Tensor) -> Tensor:
        inside = ((x >= self.low) & (x <= self.low + self.width)).all(-1)
        return torch.where(inside, -self.width.log().sum(), -math.inf)

    def sample(self, count: int) -> Tensor:
        return self.low + self.width * self.low.new_empty(count, self.features).uniform_()

    def phases(self, train: Tensor, val: Tensor) -> list[Phase]:
        def enclose(batch: Tensor, index: int) -> None:
            low, high = torch.cat([train, val]).aminmax(dim=0)
            self.low.copy_(low - self.margin * (high - low))
            self.width.copy_((1 + 2 * self.margin) * (high - low))

        return [Phase("box", 1, enclose)]


class Gaussian(DownDensity):
    """The Gaussian with the data's mean and covariance.

    Args:
        features: The dimension d.
        spread: A factor on its standard deviations.

    Example:
        >>> Gaussian(1).log_prob(torch.zeros(1, 1))
        tensor([-0.9189])
    """

    mean: Tensor
    root: Tensor

    def __init__(self, features: int, spread: float = 1.0) -> None:
        super().__init__(features)
        self.spread = spread
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("root", spread * torch.eye(features))

    @without_autocast
    def log_prob(self, x: Tensor) -> Tensor:
        white = torch.linalg.solve_triangular(self.root.T, x - self.mean, upper=True, left=False)
        log_scale = self.root.diagonal().log().sum() + self.features * math.log(2 * math.pi) / 2
        return -white.square().sum(-1) / 2 - log_scale

    @without_autocast
    def sample(self, count: int) -> Tensor:
        return self.mean + self.mean.new_empty(count, self.features).normal_() @ self.root.T

    def fit(self, train: Tensor) -> None:
        """Match the moments of these points."""
        centred = (train - train.mean(0)).double()
        # One row's worth of unit covariance keeps it invertible with few rows.
        scatter = centred.T @ centred + torch.eye(self.features, device=train.device)
        self.mean.copy_(train.mean(0))
        self.root.copy_(self.spread * torch.linalg.cholesky(scatter / len(train)))

    def phases(self, train: Tensor, val: Tensor) -> list[Phase]:
        return [Phase("Gaussian", 1, lambda *_: self.fit(train))]

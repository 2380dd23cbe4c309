"""A surface that is linear in its parameters."""

import math

import torch
from torch import Tensor, nn

from lit_pso.core.errors import require_positive


class RKHSSurface(nn.Module):
    """A linear function of fixed random Fourier features (Rahimi and Recht, 2007).

        f(x) = theta . phi(x),  phi(x) = [cos(W x), sin(W x)] / sqrt(m),  W ~ N(0, 1 / h^2)

    Its model kernel is phi(x) . phi(x'), which tends to exp(-|x - x'|^2 / 2 h^2) as m grows and
    never changes in training. That makes it the control for a network's moving kernel.

    Args:
        in_features: The dimension d of a point.
        features: The number m of random frequencies. Each gives a cosine and a sine.
        lengthscale: The kernel's scale h.

    Example:
        >>> RKHSSurface(2)(torch.zeros(5, 2)).shape
        torch.Size([5])
    """

    directions: Tensor

    def __init__(self, in_features: int, features: int = 512, lengthscale: float = 0.3) -> None:
        super().__init__()
        require_positive(features=features, lengthscale=lengthscale)
        self.register_buffer("directions", torch.randn(in_features, features) / lengthscale)
        self.output = nn.Linear(2 * features, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        angles = x @ self.directions
        features = torch.cat([angles.cos(), angles.sin()], -1) / math.sqrt(angles.shape[-1])
        return self.output(features).squeeze(-1)

"""A network with random weights."""

import itertools
import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lit_pso.core.errors import require_positive


class BayesianNet(nn.Module):
    """A dense network with Gaussian weights, which draws whole functions.

    Its first layer is of sines with random frequencies, so that it starts out able to follow a
    stationary prior as well far from the data as near them. The last layer's weights are
    correlated. Independent ones could not be sure at the data and in doubt elsewhere.

    Args:
        in_features: The dimension d of a point.
        width: Units in each hidden layer.
        depth: The number of hidden layers. Those after the first use tanh.
        frequency: The standard deviation of the first layer's frequencies, at the start.

    Attributes:
        size: The number of weights.

    Example:
        >>> net = BayesianNet(2)
        >>> net(torch.zeros(5, 2), noise=torch.randn(7, net.size)).shape
        torch.Size([7, 5])
    """

    def __init__(
        self, in_features: int, width: int = 200, depth: int = 1, frequency: float = 4.0
    ) -> None:
        super().__init__()
        require_positive(width=width, depth=depth, frequency=frequency)
        # A layer's last row is its bias.
        widths = [in_features, *[width] * depth, 1]
        self.shapes = [(before + 1, after) for before, after in itertools.pairwise(widths)]
        means = [torch.randn(shape) for shape in self.shapes]
        means[0][:-1] *= frequency / math.sqrt(in_features)
        means[0][-1].uniform_(-math.pi, math.pi)
        means[-1].zero_()
        self.mean = nn.Parameter(torch.cat([mean.flatten() for mean in means]))
        self.log_std = nn.Parameter(torch.full_like(self.mean, -3.0))
        self.mixing = nn.Parameter(torch.zeros(width + 1, width + 1))
        self.size = len(self.mean)

    def forward(self, x: Tensor, noise: Tensor) -> Tensor:
        """The (S, N) values at (N, d) points of the functions that (S, size) normal noise picks."""
        last = len(self.mixing)
        shared = noise[:, -last:] @ self.mixing / math.sqrt(last)
        weights = self.mean + self.log_std.exp() * noise + pad(shared, (self.size - last, 0))
        layers = weights.split([math.prod(shape) for shape in self.shapes], -1)
        hidden = x.expand(len(noise), -1, -1)
        for index, (flat, shape) in enumerate(zip(layers, self.shapes, strict=True)):
            layer, gain = flat.unflatten(-1, shape), shape[0] ** -0.5 if index else 1.0
            if index:
                hidden = hidden.sin() if index == 1 else hidden.tanh()
            hidden = torch.baddbmm(layer[:, -1:], hidden, layer[:, :-1], alpha=gain)
        return hidden.squeeze(-1)

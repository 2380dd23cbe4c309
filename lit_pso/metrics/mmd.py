"""A distance between two samples."""

import math

import torch
from torch import Tensor
from torchmetrics import Metric

from lit_pso.core.precision import without_autocast
from lit_pso.core.seeding import generator

_FREQUENCIES = 1536
_LENGTHSCALES = (0.03, 0.06, 0.12, 0.25, 0.5, 1.0)  # Times the square root of the dimension.


class MMD(Metric):
    """The maximum mean discrepancy between two samples of standardised points.

    The kernel is an average of Gaussians of several widths, through fixed random Fourier features.
    Two samples of one distribution, of n and m rows, are about sqrt(1/n + 1/m) apart.

    Args:
        features: The dimension d.

    Example:
        >>> MMD(2)(torch.ones(3, 2), torch.ones(5, 2)).item() < 1e-6
        True
    """

    full_state_update = False
    higher_is_better = False
    frequencies: Tensor
    sums: Tensor
    counts: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        scales = math.sqrt(features) * torch.tensor(_LENGTHSCALES, device="cpu")
        normal = torch.randn(features, _FREQUENCIES, generator=generator("mmd"), device="cpu")
        self.register_buffer("frequencies", normal / scales.repeat(_FREQUENCIES // len(scales)))
        self.add_state("sums", torch.zeros(2, 2 * _FREQUENCIES, dtype=torch.float64), "sum")
        self.add_state("counts", torch.zeros(2, 1, dtype=torch.float64), "sum")

    @without_autocast
    def update(self, first: Tensor, second: Tensor) -> None:
        """Add some rows of each sample."""
        for side, x in enumerate((first, second)):
            self.counts[side] += len(x)
            for rows in x.split(1024):
                angles = rows.to(self.frequencies) @ self.frequencies
                self.sums[side] += torch.cat([angles.cos().sum(0), angles.sin().sum(0)])

    def compute(self) -> Tensor:
        return (self.sums / self.counts).diff(dim=0).norm() / math.sqrt(_FREQUENCIES)

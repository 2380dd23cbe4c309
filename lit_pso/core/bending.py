"""The map asinh((x - centre) / width): linear near its centre, and a logarithm far from it."""

from typing import NamedTuple

import torch
from torch import Tensor


class Bend(NamedTuple):
    """That map for each column of (..., d) rows. It leaves a column with a width of 0 as it is.

    Example:
        >>> bend = Bend(torch.zeros(2), torch.tensor([1.0, 0.0]))
        >>> bend(torch.tensor([200.0, 200.0])).round().tolist()
        [6.0, 200.0]
    """

    centre: Tensor
    width: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return torch.where(self.width > 0, ((x - self.centre) / self._divisor).asinh(), x)

    def inverse(self, z: Tensor) -> Tensor:
        """Back from the map's values."""
        return torch.where(self.width > 0, self.centre + self.width * z.sinh(), z)

    def log_slopes(self, x: Tensor) -> Tensor:
        """The logarithm of the map's derivative, for each row and column."""
        return torch.where(self.width > 0, -torch.hypot(x - self.centre, self._divisor).log(), 0.0)

    @property
    def _divisor(self) -> Tensor:
        return self.width.where(self.width > 0, 1)


def bend_tails(z: Tensor, reach: float) -> Tensor:
    """Standardised values, nearly as they are within `reach` of 0, and drawn in beyond it."""
    return reach * Bend(z.new_zeros(()), z.new_full((), reach))(z)

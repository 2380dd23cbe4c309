"""A surface over images."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from lit_pso.errors import require_positive


class _Residual(nn.Module):
    """Halve the resolution, then add two convolutions' worth of correction."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.shrink = nn.Conv2d(before, after, 3, stride=2, padding=1)
        self.correct = nn.Sequential(
            nn.SiLU(),
            nn.Conv2d(after, after, 3, padding=1),
            nn.SiLU(),
            nn.Conv2d(after, after, 3, padding=1),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.shrink(nn.functional.silu(x))
        return x + self.correct(x)


class ConvolutionalSurface(nn.Module):
    """A residual network from (N, channels, height, width) images of any size to (N,) heights.

    It has no batch normalisation, which would let up and down samples see each other.

    Args:
        in_features: The images' channels.
        widths: The channels at full resolution, and after each halving.

    Example:
        >>> import torch
        >>> ConvolutionalSurface(3)(torch.zeros(5, 3, 8, 8)).shape
        torch.Size([5])
    """

    def __init__(self, in_features: int, widths: Sequence[int] = (16, 16, 32, 64)) -> None:
        super().__init__()
        require_positive(widths=min(widths, default=0))
        blocks = [_Residual(*pair) for pair in pairwise(widths)]
        self.hidden = nn.Sequential(nn.Conv2d(in_features, widths[0], 3, padding=1), *blocks)
        self.output = nn.Linear(widths[-1], 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(nn.functional.silu(self.hidden(x)).mean((2, 3))).squeeze(-1)

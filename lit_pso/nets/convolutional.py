"""A surface over images."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from lit_pso.core.errors import require_positive


class _Residual(nn.Module):
    """Halve the resolution, then add two convolutions' worth of correction."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.shrink = nn.Conv2d(before, after, 3, stride=2, padding=1)
        self.correct = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(after, after, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(after, after, 3, padding=1),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.shrink(x.relu())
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

    def __init__(self, in_features: int, widths: Sequence[int] = (16, 16, 32)) -> None:
        super().__init__()
        require_positive(widths=min(widths, default=0))
        blocks = [_Residual(*pair) for pair in pairwise(widths)]
        first = nn.Conv2d(in_features, widths[0], 3, padding=1, padding_mode="replicate")
        self.hidden = nn.Sequential(first, *blocks)
        for layer in self.hidden.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)
        # Half of the first filters start blind to flat colour, which would drown out all texture.
        edges = first.weight.data[::2]
        edges.sub_(edges.mean((2, 3), keepdim=True)).mul_(4)
        for parameter in [first.bias, *(block.correct[-1].weight for block in blocks)]:
            nn.init.zeros_(parameter)  # type: ignore[arg-type]
        self.output = nn.Linear(widths[-1], 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.hidden(x).relu().mean((2, 3))).squeeze(-1)

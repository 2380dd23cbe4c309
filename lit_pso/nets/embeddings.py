"""Embeddings: networks that sum up (N, c) conditions in a few numbers each."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lit_pso.core.errors import UserError, require_positive

_SMALLEST = 4  # Convolutions go on until no side is longer.


class DenseEmbedding(nn.Sequential):
    """A fully connected embedding, for many conditions in no particular order.

    Args:
        in_features: The number of conditions.
        out_features: The length of their summary.
        width: Units in each of the two hidden layers.

    Example:
        >>> DenseEmbedding(600)(torch.zeros(5, 600)).shape
        torch.Size([5, 16])
    """

    def __init__(self, in_features: int, out_features: int = 16, width: int = 64) -> None:
        require_positive(out_features=out_features, width=width)
        first, second = nn.Linear(in_features, width), nn.Linear(width, width)
        super().__init__(first, nn.SiLU(), second, nn.SiLU(), nn.Linear(width, out_features))


class _Pyramid(nn.Module):
    """Strided convolutions. Each level's mean tells what is there, and the last level where."""

    def __init__(self, shape: Sequence[int], stride: int, width: int, out_features: int) -> None:
        super().__init__()
        require_positive(out_features=out_features, width=width)
        self.shape, self.levels = tuple(shape), nn.ModuleList()
        channels, *sides = shape
        convolution = nn.Conv1d if len(sides) == 1 else nn.Conv2d
        while not self.levels or max(sides) > _SMALLEST:
            layer = convolution(channels, width, 2 * stride - 1, stride, padding=stride - 1)
            nn.init.kaiming_normal_(layer.weight)
            self.levels.append(nn.Sequential(layer, nn.SiLU()))
            channels, sides = width, [math.ceil(side / stride) for side in sides]
        self.head = DenseEmbedding(width * (len(self.levels) + math.prod(sides)), out_features)

    def forward(self, x: Tensor) -> Tensor:
        x, means = x.unflatten(1, self.shape), []
        for level in self.levels:
            x = level(x)
            means.append(x.flatten(2).mean(2))
        return self.head(torch.cat([*means, x.flatten(1)], 1))


class SeriesEmbedding(_Pyramid):
    """A convolutional embedding of conditions that are one series, or several of one length.

    Args:
        in_features: The number of conditions.
        channels: The number of series, which follow one another in a row.
        out_features: The length of their summary.
        width: Filters in each convolution.

    Example:
        >>> SeriesEmbedding(600, channels=2)(torch.zeros(5, 600)).shape
        torch.Size([5, 16])
    """

    def __init__(
        self, in_features: int, channels: int = 1, out_features: int = 16, width: int = 16
    ) -> None:
        require_positive(channels=channels)
        if in_features % channels:
            raise UserError(
                f"{in_features} given columns are not {channels} series of one length. Set "
                "--model.embedding.channels."
            )
        super().__init__((channels, in_features // channels), 4, width, out_features)


class ImageEmbedding(_Pyramid):
    """A convolutional embedding of conditions that are a flat (channels, height, width) image.

    Args:
        in_features: The number of conditions.
        channels: The image's channels.
        height: Its rows of pixels. By default it is square.
        out_features: The length of its summary.
        width: Filters in each convolution.

    Example:
        >>> ImageEmbedding(3 * 8 * 8, channels=3)(torch.zeros(5, 192)).shape
        torch.Size([5, 16])
    """

    def __init__(
        self,
        in_features: int,
        channels: int = 1,
        height: int | None = None,
        out_features: int = 16,
        width: int = 16,
    ) -> None:
        require_positive(channels=channels, height=height)
        rows = height or max(1, math.isqrt(in_features // channels))
        shape = channels, rows, in_features // (channels * rows) if height else rows
        if math.prod(shape) != in_features:
            raise UserError(
                f"{in_features} given columns are no image of shape {shape}. Set "
                "--model.embedding.channels and --model.embedding.height."
            )
        super().__init__(shape, 2, width, out_features)

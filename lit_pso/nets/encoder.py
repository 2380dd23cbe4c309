"""Networks for learning features of images: an encoder, and fixed random sketches."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool1d, conv2d

from lit_pso.core.errors import UserError, require_positive

_SIDE = 4  # The side of the last convolution's output, at most.
_CELLS = 3  # `RandomFilters` averages over this many cells along each side.


class Encoder(nn.Module):
    """Three strided convolutions, a hidden layer and a code (after Hjelm et al., 2019).

    Args:
        shape: The images' (channels, height, width).
        channels: The first convolution's outputs. Each later one has twice as many.
        hidden: Units in the hidden layer.
        code: Units in the code.

    Attributes:
        widths: The number of features in each layer that `forward` returns.

    Example:
        >>> Encoder([3, 32, 32]).widths
        {'conv': 2048, 'hidden': 1024, 'code': 64}
    """

    def __init__(
        self, shape: Sequence[int], channels: int = 32, hidden: int = 1024, code: int = 64
    ) -> None:
        super().__init__()
        require_positive(channels=channels, hidden=hidden, code=code)
        if min(shape[1:]) < 8:
            raise UserError(f"The encoder needs images of 8 x 8 pixels or more, not {shape[1:]}.")
        self.conv = nn.Sequential()
        for before, after in itertools.pairwise([shape[0], channels, 2 * channels, 4 * channels]):
            self.conv.extend([nn.Conv2d(before, after, 4, stride=2, padding=1), nn.ReLU()])
        height, width = (min(_SIDE, side // 8) for side in shape[1:])
        if max(shape[1:]) // 8 > _SIDE:
            self.conv.append(_CellMeans(height, width))
        self.widths = {"conv": 4 * channels * height * width, "hidden": hidden, "code": code}
        self.hidden, self.code = nn.Linear(self.widths["conv"], hidden), nn.Linear(hidden, code)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.normal_(layer.weight, std=math.sqrt(0.5 / layer.weight[0].numel()))
                nn.init.zeros_(layer.bias)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        conv = self.conv(images.contiguous(memory_format=torch.channels_last)).flatten(1)
        hidden = self.hidden(conv).relu()
        return {"conv": conv, "hidden": hidden, "code": self.code(hidden)}


class _CellMeans(nn.Module):
    """`nn.AdaptiveAvgPool2d` as two products, whose gradient CUDA allows in deterministic mode."""

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        self.cells = height, width

    def forward(self, maps: Tensor) -> Tensor:
        down, across = (
            adaptive_avg_pool1d(torch.eye(side, dtype=maps.dtype, device=maps.device), cells)
            for side, cells in zip(maps.shape[-2:], self.cells, strict=True)
        )
        return down.T @ maps @ across


class _CodeOnly(nn.Module):
    def __init__(self, net: nn.Module, shape: Sequence[int]) -> None:
        super().__init__()
        self.net, weight = net, next(net.parameters())
        with torch.no_grad():
            self.widths = {"code": self.eval()(weight.new_zeros(2, *shape))["code"].shape[1]}
        self.train()

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return {"code": self.net(images).flatten(1)}


def as_encoder(net: nn.Module, shape: Sequence[int]) -> Encoder:
    """An `Encoder` as it is, or any network from images to codes made to look like one."""
    return cast(Encoder, net if hasattr(net, "widths") else _CodeOnly(net, shape))


class Sketch(nn.Module, ABC):
    """A fixed summary of an image: standardised numbers, along random orthogonal directions.

    A score cannot be estimated in the pixels' thousands of dimensions. What a code says about a
    sketch is a lower bound on what it says about the image.

    Args:
        width: How many numbers `describe` gives.
        size: The number of directions at most.
    """

    mean: Tensor
    std: Tensor
    directions: Tensor

    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        require_positive(size=size)
        self.size = min(size, width)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))
        self.register_buffer("directions", nn.init.orthogonal_(torch.empty(width, self.size)))

    @abstractmethod
    def describe(self, images: Tensor) -> Tensor:
        """The (N, width) numbers to project."""

    def fit(self, images: Tensor) -> None:
        """Take the moments that standardise those numbers."""
        std, mean = torch.std_mean(self.describe(images), 0, correction=0)
        self.mean.copy_(mean)
        self.std.copy_(std.clamp(min=0.1 * float(std.mean()) or 1.0))

    def forward(self, images: Tensor) -> Tensor:
        return (self.describe(images) - self.mean) / self.std @ self.directions


class RandomProjection(Sketch):
    """A linear sketch of the pixels (Wen et al., 2020).

    Args:
        shape: The images' (channels, height, width).
        size: The number of directions at most.
    """

    def __init__(self, shape: Sequence[int], size: int = 256) -> None:
        super().__init__(math.prod(shape), size)

    def describe(self, images: Tensor) -> Tensor:
        return images.flatten(1)


class RandomFilters(Sketch):
    """A sketch of textures and colours: how strongly random filters respond in each of 3 x 3 cells.

    A code that explains a linear sketch can be linear itself. One that explains this sketch has to
    find edges wherever they lie in a cell. Nothing in it is learnt.

    Args:
        shape: The images' (channels, height, width).
        size: The number of directions that the responses are projected on, at most.
        filters: The number of 4 x 4 filters.
    """

    filters: Tensor

    def __init__(self, shape: Sequence[int], size: int = 128, filters: int = 32) -> None:
        require_positive(filters=filters)
        super().__init__((filters + shape[0]) * _CELLS**2, size)
        weights = torch.randn(filters, shape[0], 4, 4)
        self.register_buffer("filters", weights - weights.mean((2, 3), keepdim=True))
        self.cell_means = _CellMeans(_CELLS, _CELLS)

    def describe(self, images: Tensor) -> Tensor:
        responses = conv2d(images, self.filters, stride=2).abs()
        textures, colours = self.cell_means(responses), self.cell_means(images)
        return torch.cat([(textures + 0.01).sqrt(), colours], 1).flatten(1)

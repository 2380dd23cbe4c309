"""Turning a `DeepConvGP`'s lists of settings into a list of layers."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lit_pso.core.errors import UserError


class Pooled(NamedTuple):
    """A `PooledGPLayer`'s inducing patches, channels and pooling."""

    points: int
    channels: int
    pool: int


class Plain(NamedTuple):
    """A layer with an RBF kernel on its patches: a `HiddenLayer`, or the last layer."""

    patch_size: int
    stride: int
    inducing: Sequence[int]
    lengthscale: float
    outputscale: float
    channels: int


_POOLED = (32, 64, 64, 128, 128, 256), (16, 32, 32, 64, 64, 64), (2, 1, 2, 1, 2, 4)
_TWO_PLAIN = (4, 3), (2, 1), ((32, 32), (192, 192)), (1.5, 0.8), (1e-4, 200.0), (12,)


def layout(
    pooled: Sequence[Sequence[int] | None], plain: Sequence[Sequence[Any] | None]
) -> tuple[list[Pooled], list[Plain]]:
    """The layers, from a list or None for each of their fields.

    Example:
        >>> [len(layers) for layers in layout([None] * 3, [None] * 6)]
        [6, 1]
        >>> [len(layers) for layers in layout([None] * 3, [None] * 5 + [[8]])]
        [0, 2]
    """
    only_plain = all(x is None for x in pooled) and any(x is not None for x in plain)
    first = [] if only_plain else _filled(pooled, _POOLED)
    if len(set(map(len, first))) > 1:
        raise UserError("pooled_patches, pooled_channels and pools need an entry for each layer.")
    stack = [Pooled(*layer) for layer in zip(*first, strict=True)]
    defaults: Sequence[Sequence[Any]] = _TWO_PLAIN
    if stack:
        defaults = (1,), (1,), ((64, 64),), (3 * math.sqrt(stack[-1].channels),), (200.0,), ()
    *rest, channels = _filled(plain, defaults)
    if {len(setting) for setting in rest} != {len(channels) + 1}:
        raise UserError(
            "patch_sizes, strides, inducing, lengthscales and outputscales need an entry for "
            "each layer, and channels one for each hidden layer."
        )
    return stack, [Plain(*layer) for layer in zip(*rest, [*channels, 0], strict=True)]


def _filled(given: Sequence[Any], defaults: Sequence[Any]) -> list[Any]:
    return [usual if own is None else own for own, usual in zip(given, defaults, strict=True)]

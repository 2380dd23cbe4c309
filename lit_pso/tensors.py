"""Making, thinning and resizing tensors."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn


def as_tensor(values: Tensor | ArrayLike) -> Tensor:
    """A tensor from an array, a dataframe or a list, whose floats torch would round to float32."""
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, order="C"))


def thinned(rows: Tensor, most: int) -> Tensor:
    """Evenly spaced rows, so many at most."""
    return rows[:: math.ceil(len(rows) / most)]


def even_steps(rows: int, count: int, device: torch.device) -> Tensor:
    """The indices of exactly `count` of so many rows, or of all, at steps as even as can be."""
    count = min(rows, count)
    return torch.arange(count, device=device) * rows // count


def resize_buffers(module: nn.Module, state: Mapping[str, Tensor], prefix: str, *_: object) -> None:
    """A hook before loading a state dict, for a module whose fit decides its buffers' shapes."""
    for name, buffer in module.named_buffers():
        setattr(module, name, buffer.new_empty(state.get(prefix + name, buffer).shape))

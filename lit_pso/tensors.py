"""Turning a caller's values into a tensor, and taking evenly spaced rows of one."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def as_tensor(values: Tensor | ArrayLike) -> Tensor:
    """A tensor from an array, a dataframe or a list, whose floats torch would round to float32."""
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, order="C"))


def thinned(rows: Tensor, most: int) -> Tensor:
    """Evenly spaced rows, so many at most."""
    return rows[:: math.ceil(len(rows) / most)]

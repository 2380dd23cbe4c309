"""Rows with equal inputs: copies mislead the evidence, and replicates measure the noise."""

import torch
from torch import Tensor

_DISAGREEING = 0.05


def has_replicates(x: Tensor, y: Tensor) -> bool:
    """Whether equal inputs often have different targets, so that equal rows are so by chance."""
    counts = _keys(x)[first_copies(x, y)].unique(return_counts=True)[1]
    return bool((counts > 1).double().mean() >= _DISAGREEING)


def first_copies(x: Tensor, y: Tensor) -> Tensor:
    """A mask with each different row once. One given twice would look like proof of no noise.

    Example:
        >>> first_copies(torch.tensor([[1.0], [2.0], [1.0], [1.0]]), torch.tensor([0, 0, 0, 1]))
        tensor([ True,  True, False,  True])
    """
    keys, order = _keys(torch.column_stack([x, y.to(x)])).sort(stable=True)
    first = torch.cat([torch.ones_like(keys[:1], dtype=torch.bool), keys[1:] != keys[:-1]])
    return first.scatter(0, order, first)


def rows_among(points: Tensor, x: Tensor) -> int:
    """How many of some (M, D) points are rows of x, but for rounding.

    Example:
        >>> rows_among(torch.tensor([[1.0], [1.5]]), torch.tensor([[1.0], [2.0]]))
        1
    """
    keys = _keys(torch.cat([points, x]).double().round(decimals=4))
    return int(torch.isin(keys[: len(points)].unique(), keys[len(points) :]).sum())


def count_distinct(x: Tensor) -> int:
    """The number of different (N, D) rows."""
    return len(_keys(x).unique())


def _keys(x: Tensor) -> Tensor:
    """One number for each row, which only equal rows share. Comparing rows is far slower."""
    return (x.double() * torch.arange(1, x.shape[1] + 1, device=x.device).double().sin()).sum(1)

"""Rows with equal inputs: copies mislead the evidence, and replicates measure the noise."""

import torch
from torch import Tensor

_DISAGREEING = 0.05
_NEAR = 0.1  # A share of the mean square distance between rows.


def has_replicates(x: Tensor, y: Tensor) -> bool:
    """Whether equal inputs often have different targets, so that equal rows are so by chance."""
    different = torch.column_stack([x, y.to(x)]).unique(dim=0)
    counts = different[:, : x.shape[1]].unique(dim=0, return_counts=True)[1]
    return bool((counts > 1).double().mean() >= _DISAGREEING)


def first_copies(x: Tensor, y: Tensor) -> Tensor:
    """A mask with each different row once. One given twice would look like proof of no noise.

    Example:
        >>> first_copies(torch.tensor([[1.0], [2.0], [1.0], [1.0]]), torch.tensor([0, 0, 0, 1]))
        tensor([ True,  True, False,  True])
    """
    rows = torch.column_stack([x, y.to(x)]).double()
    keys = (rows * torch.arange(1, rows.shape[1] + 1, device=x.device).double().sin()).sum(1)
    keys, order = keys.sort(stable=True)
    first = torch.cat([torch.ones_like(keys[:1], dtype=torch.bool), keys[1:] != keys[:-1]])
    return first.scatter(0, order, first)


def one_for_each_subject(x: Tensor, group: Tensor) -> Tensor:
    """A mask with each subject's first row, or with all rows if subjects' inputs vary enough.

    Rows at nearly the same inputs share their subject's own deviation, which would pass for detail
    of the function.

    Example:
        >>> one_for_each_subject(torch.tensor([[1.0], [1.1], [5.0]]), torch.tensor([7, 7, 8]))
        tensor([ True, False,  True])
    """
    earlier, squares = (group[:, None] == group).tril(-1), torch.cdist(x, x).square()
    are_near = (squares * earlier).sum() < _NEAR * squares.mean() * earlier.sum()
    return ~(earlier.any(1) & are_near)


def rows_among(points: Tensor, x: Tensor) -> int:
    """How many of some (M, D) points are rows of x, but for rounding.

    Example:
        >>> rows_among(torch.tensor([[1.0], [1.5]]), torch.tensor([[1.0], [2.0]]))
        1
    """
    sides = [side.double().round(decimals=4).unique(dim=0) for side in (points, x)]
    return sum(map(len, sides)) - len(torch.cat(sides).unique(dim=0))

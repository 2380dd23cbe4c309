"""Rows with equal inputs: copies mislead the evidence, and replicates measure the noise."""

import torch
from torch import Tensor

_DISAGREEING = 0.05


def has_replicates(x: Tensor, y: Tensor) -> bool:
    """Whether equal inputs often have different targets, so that equal rows are so by chance."""
    counts = without_copies(x, y)[0].unique(dim=0, return_counts=True)[1]
    return bool((counts > 1).double().mean() >= _DISAGREEING)


def without_copies(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Each different row once. One that is given twice would look like proof of no noise."""
    rows = torch.column_stack([x, y.to(x)]).unique(dim=0)
    return rows[:, : x.shape[1]], rows[:, x.shape[1] :].reshape(-1, *y.shape[1:])

"""Row weights, as how often each row is drawn."""

import dataclasses

import torch
from torch import Tensor

from lit_pso.data.batch import Batch


def normalised(rows: Batch) -> Batch:
    """The rows that have any weight, with weights that average one."""
    if rows.weight is None:
        return rows
    weight = rows.weight[counted := rows.weight > 0]
    return dataclasses.replace(rows[counted], weight=weight / weight.mean())


def by_weight(totals: Tensor, places: Tensor) -> Tensor:
    """The rows at places from 0 to N, along a line on which each is as long as its weight.

    Example:
        >>> by_weight(torch.tensor([0.2, 2.0, 0.8]).cumsum(0), torch.arange(3) + 0.5)
        tensor([1, 1, 2])
    """
    return torch.searchsorted(totals, places.to(totals)).clamp(max=len(totals) - 1)


def resampled(rows: Batch) -> Batch:
    """As many rows without weights, each repeated about as often as its weight says."""
    if rows.weight is None:
        return rows
    places = torch.arange(len(rows), dtype=torch.float64, device=rows.weight.device) + 0.5
    places = places * rows.weight.mean()
    return dataclasses.replace(rows, weight=None)[by_weight(rows.weight.cumsum(0), places)]

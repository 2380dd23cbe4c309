"""Putting a batch back together, for losses that couple its rows."""

import torch
from torch import Tensor

from lit_pso.data.batches import placement


def own_rows(rows: Tensor) -> Tensor:
    """Return this device's share of rows that all devices hold, dealt out as a batch's rows are."""
    rank, ranks = placement()
    return rows[rank::ranks]


def all_rows(own: Tensor) -> Tensor:
    """Return the rows of all devices, undoing `own_rows`.

    The gradient reaches this device's rows alone, times the number of devices. So if every device
    takes the same loss of the result, their mean gradient is that of a single process.
    """
    rank, ranks = placement()
    if ranks == 1:
        return own
    count = torch.tensor(len(own), device=own.device)
    torch.distributed.all_reduce(count)
    fixed, rows = own.detach(), own.new_zeros(int(count), *own.shape[1:])
    rows[rank::ranks] = fixed
    torch.distributed.all_reduce(rows)
    rows[rank::ranks] = fixed + ranks * (own - fixed)
    return rows

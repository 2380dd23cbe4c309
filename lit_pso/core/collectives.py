"""Sharing one computation out among the devices of a run."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class ProcessGroup:
    """A device's place among those that run the same code. All must make the same calls.

    Attributes:
        rank: This device's index.
        size: The number of devices.

    Example:
        >>> [ProcessGroup(rank, 2).share(torch.arange(5)).tolist() for rank in (0, 1)]
        [[0, 1, 2], [3, 4, 4]]
    """

    rank: int = 0
    size: int = 1

    def share(self, rows: Tensor) -> Tensor:
        """This device's part of rows that all have. The last row pads the parts to one length."""
        if self.size == 1:
            return rows
        length = math.ceil(len(rows) / self.size)
        places = torch.arange(length, device=rows.device) + self.rank * length
        return rows[places.clamp(max=len(rows) - 1)]

    def gather(self, part: Tensor, rows: int) -> Tensor:
        """Join what the devices made of their shares of so many rows, without the padding."""
        if self.size == 1:
            return part
        whole = part.new_empty(self.size * len(part), *part.shape[1:])
        torch.distributed.all_gather(list(whole.split(len(part))), part.contiguous())
        return whole[:rows]

    def map(self, function: Callable[[Tensor], Tensor], rows: Tensor, chunk: int) -> Tensor:
        """Apply a row-by-row function, in chunks, each device taking its share."""
        parts = [function(part) for part in self.share(rows).split(chunk)]
        return self.gather(torch.cat(parts), len(rows))

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Replace a tensor by its sum over the devices."""
        if self.size > 1:
            torch.distributed.all_reduce(tensor)
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Replace a tensor by the first device's, so that rounding cannot part the devices."""
        if self.size > 1:
            torch.distributed.broadcast(tensor, 0)
        return tensor


ALONE = ProcessGroup()


def placement() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def all_gather_object(own: Any) -> list[Any]:
    """Every process's object, by rank."""
    each = [own] * placement()[1]
    if len(each) > 1:
        torch.distributed.all_gather_object(each, own)
    return each

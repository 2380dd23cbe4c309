"""Sharing one computation out among the devices of a run."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

__all__ = ["ALONE", "Team"]


@dataclass(frozen=True)
class Team:
    """A device's place among those that run the same code. All must make the same calls.

    Attributes:
        rank: This device's index.
        size: The number of devices.

    Example:
        >>> [Team(rank, 2).share(torch.arange(5)).tolist() for rank in (0, 1)]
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

    def shard(self, rows: Tensor) -> Tensor:
        """This device's part of rows that all have, dealt out in turn as a batch's rows are."""
        return rows[self.rank :: self.size]

    def unshard(self, own: Tensor) -> Tensor:
        """Undo `shard` by an all-gather, for a loss that couples the rows.

        The gradient reaches this device's rows alone, times the number of devices. So if all take
        the same loss of the result, their mean gradient is that of a single process.
        """
        if self.size == 1:
            return own
        count = self.all_reduce(torch.tensor(len(own), device=own.device))
        fixed, rows = own.detach(), own.new_zeros(int(count), *own.shape[1:])
        rows[self.rank :: self.size] = fixed
        self.all_reduce(rows)[self.rank :: self.size] = fixed + self.size * (own - fixed)
        return rows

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

    deal, join, add_up, agree = shard, unshard, all_reduce, broadcast  # Released names.


ALONE = Team()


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

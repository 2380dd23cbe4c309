"""The batch that every datamodule gives and every module takes."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Batch:
    """Some rows of a data set, in its own units. A whole split is one `Batch` too.

    Attributes:
        x: The (N, ...) inputs or samples. Tables give float64, in their schema's coding.
        y: The (N, targets) numbers or (N,) class indices to predict.
        truth: The (N,) values of the function being learnt, where they are known.
        row: For prediction, the (N,) positions of the rows in the input.
        weight: The (N,) weights of the rows, where they differ. In a split they average one.
        group: The (N,) integers that are equal for the rows of one subject, and for copies of one
            record. None where each row stands alone.
        unseen: The (N, columns) mask of the labels that the fit never saw, if there are any. In
            `x` they count as empty cells.

    Example:
        >>> len(Batch(torch.zeros(5, 2))[:3])
        3
    """

    x: Tensor
    y: Tensor | None = None
    truth: Tensor | None = None
    row: Tensor | None = None
    weight: Tensor | None = None
    group: Tensor | None = None
    unseen: Tensor | None = None

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: slice | Tensor) -> "Batch":
        if isinstance(rows, Tensor) and self.x.is_cuda:
            rows = rows.to(self.x.device, non_blocking=True)
        return self._map(lambda tensor: tensor[rows])

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        """The same rows on a device. The host never waits for a copy to a GPU."""
        non_blocking = non_blocking or torch.device(device).type == "cuda"
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    @staticmethod
    def cat(batches: Sequence["Batch"]) -> "Batch":
        """The rows of several batches, with the parts that all of them have."""
        names = [n for n in vars(batches[0]) if all(vars(b)[n] is not None for b in batches)]
        return Batch(**{name: torch.cat([vars(b)[name] for b in batches]) for name in names})

    def group_indices(self) -> Tensor:
        """Each row's group, counted from 0 in the order in which the groups first appear.

        Example:
            >>> Batch(torch.zeros(4, 1), group=torch.tensor([9, -5, 9, 2])).group_indices()
            tensor([0, 1, 0, 2])
        """
        places = torch.arange(len(self), device=self.x.device)
        if self.group is None:
            return places
        _, inverse = self.group.unique(return_inverse=True)
        first = places.scatter_reduce(0, inverse, places, "amin", include_self=False)
        indices: Tensor = first[inverse].unique(return_inverse=True)[1]
        return indices

    def checksum(self, rows: int | None = None) -> int:
        """A number that tells these rows from others, by the first so many of them."""
        parts = (t[:rows].numpy(force=True).tobytes() for t in (self.x, self.y) if t is not None)
        return zlib.crc32(b"".join(parts), len(self))

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(**{name: function(t) for name, t in vars(self).items() if t is not None})

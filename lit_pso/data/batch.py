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

    Example:
        >>> len(Batch(torch.zeros(5, 2))[:3])
        3
    """

    x: Tensor
    y: Tensor | None = None
    truth: Tensor | None = None
    row: Tensor | None = None
    weight: Tensor | None = None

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
        """The rows of several batches."""
        names = [name for name, tensor in vars(batches[0]).items() if tensor is not None]
        return Batch(**{name: torch.cat([vars(b)[name] for b in batches]) for name in names})

    def checksum(self, rows: int | None = None) -> int:
        """A number that tells these rows from others, by the first so many of them."""
        parts = (t[:rows].numpy(force=True).tobytes() for t in (self.x, self.y) if t is not None)
        return zlib.crc32(b"".join(parts), len(self))

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(**{name: function(t) for name, t in vars(self).items() if t is not None})

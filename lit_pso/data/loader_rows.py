"""The rows of one loader of a user's: a bounded sample, and those held out of its batches."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from lit_pso.core.collectives import all_gather_object, placement
from lit_pso.core.errors import UserError
from lit_pso.core.seeding import generator, seeded_everything
from lit_pso.data.batch import Batch

SAMPLE_ROWS, HELD_OUT_ROWS, _SAMPLE_BYTES = 2**16, 2**13, 2**28
UNKNOWN_ROWS = 1_000_000  # What a long loader without a length is taken to have.
_CPU = torch.device("cpu")
_LOADER_SETTINGS = "collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context"


class LoaderRows:
    """A sample of one loader. Reading it leaves the loader and the random streams as they were.

    A dataset that can be indexed is sampled all over, and a stream from its start.

    Args:
        loader: Gives batches.
        convert: Makes a `Batch` of one.
        name: Keys the random numbers of the sample.
        hold_out: Set a tenth of the sample aside for validation, `HELD_OUT_ROWS` at most.

    Attributes:
        sample: Some of the rows, shuffled, and the same on every device.
        held_out: Likewise those set aside.
        count: The training rows in a pass, on all devices together.
        head: The first rows of a long stream, in their order.
    """

    def __init__(
        self, loader: Any, convert: Callable[[Any], Batch], name: str, hold_out: bool = False
    ) -> None:
        if isinstance(loader, Iterator):
            raise UserError("A fit reads its loader more than once. Use an IterableDataset.")
        self.convert, self._name = convert, name
        indices = _indices(loader)
        with seeded_everything(name):
            if indices is not None and hold_out:
                self._require_fixed_rows(loader, indices[:8])
            source = loader if indices is None else _shuffled(loader, indices)
            rows, sizes, ended = self._bounded(source)
        self.batch_size = sizes[0]
        self.head = None if ended or indices is not None else rows
        if indices is None:
            self._length = len(sizes) if ended else _length(loader)
        else:  # The loader's own length is one device's, if its sampler shards.
            self._length = len(data.BatchSampler(indices, loader.batch_size, loader.drop_last))
        count = len(rows) if ended else len(rows) * self._length // len(sizes) or UNKNOWN_ROWS
        ranks = placement()[1]
        self._apart = len(set(all_gather_object(rows.checksum()))) > 1  # Each has its own rows.
        self._repeated = ranks > 1 and not self._apart and not _lightning_shards(loader)
        if self._apart:
            rows = Batch.cat(all_gather_object(rows[: SAMPLE_ROWS // ranks]))
            count = sum(all_gather_object(count))
            self._length = max(all_gather_object(self._length))
        rows = rows[torch.randperm(len(rows), generator=generator("sample"), device="cpu")]
        aside = min(HELD_OUT_ROWS, math.ceil(len(rows) / 10)) if hold_out else 0
        self.sample, self.held_out, self.count = rows[aside:], rows[:aside], count - aside
        # Held-out rows are known by their values. A value that training rows have too stays in.
        self._barred = _hashes(self.held_out)
        if aside:
            self._barred = self._barred[~torch.isin(self._barred, _hashes(self.sample))]

    def batches(self, devices: int) -> int:
        """The batches in an epoch, on each of so many devices."""
        batches = self._length or math.ceil(UNKNOWN_ROWS / self.batch_size)
        return batches if self._apart or self._repeated else math.ceil(batches / devices)

    def own_share(self, rows: Batch) -> Batch:
        """A batch without its held-out rows, and shared out if all devices get the same."""
        if self._repeated:
            rank, ranks = placement()
            rows = rows[rank::ranks]
        if len(self._barred) and len(rows):
            kept = ~torch.isin(_hashes(rows), self._barred)
            return rows[kept] if kept.any() else self.filled(rows[:0], 1)
        return rows

    def filled(self, rows: Batch, size: int) -> Batch:
        """The rows, and as many random ones of the sample as it takes to have so many."""
        if len(rows) == size:
            return rows
        more = self.sample[torch.randint(len(self.sample), (size - len(rows),), device="cpu")]
        return Batch.cat([rows, more.to(rows.x.device)])

    def _bounded(self, loader: Iterable) -> tuple[Batch, list[int], bool]:
        """The first rows, on the CPU; the sizes of their batches; and whether they are all."""
        parts, rows, size, batches = [], 0, 0, iter(loader)
        for batch in batches:
            parts.append(part := self.convert(batch).to(_CPU))
            rows, size = rows + len(part), size + part.x.nbytes
            if rows >= SAMPLE_ROWS or size >= _SAMPLE_BYTES:
                break
        if not rows:
            raise UserError(f"The {self._name} loader gives no rows, or too few.")
        ended = not list(itertools.islice(batches, 1))
        return Batch.cat(parts), [max(1, len(part)) for part in parts], ended

    def _require_fixed_rows(self, loader: data.DataLoader, indices: Tensor) -> None:
        first, second = (
            self.convert(loader.collate_fn([loader.dataset[i] for i in indices.tolist()]))
            for _ in range(2)
        )
        if first.checksum() != second.checksum():
            raise UserError(
                "The dataset gives other values each time that a row is read, so no rows can be "
                "held out of its batches. Add a val loader."
            )


def _hashes(rows: Batch) -> Tensor:
    """One integer for each row, which identical rows share. The sum wraps around."""
    parts = [t.reshape(len(t), t.shape[1:].numel()) for t in (rows.x, rows.y) if t is not None]
    bits = torch.cat([part.cpu().float() for part in parts], 1).view(torch.int32).long()
    factors = torch.randint(2**62, bits.shape[1:], generator=generator("hash"), device="cpu")
    return (bits * factors).sum(1)


def _length(loader: Any) -> int:
    try:
        return len(loader)
    except TypeError:
        return 0


def _lightning_shards(loader: Any) -> bool:
    """Whether Lightning gives it a `DistributedSampler`."""
    indexed = not isinstance(getattr(loader, "dataset", None), data.IterableDataset)
    return isinstance(loader, data.DataLoader) and indexed


def _indices(loader: Any) -> Tensor | None:
    """The places in a dataset that a plain loader reads, if it takes each once."""
    plain = getattr(type(loader), "__iter__", None) is data.DataLoader.__iter__
    if not plain or loader.batch_size is None or not _lightning_shards(loader):
        return None
    sampler = loader.sampler
    if type(sampler) is data.SubsetRandomSampler:
        return torch.as_tensor(sampler.indices, device="cpu")
    whole = type(sampler) in (data.SequentialSampler, data.DistributedSampler) or (
        type(sampler) is data.RandomSampler
        and not sampler.replacement
        and len(sampler) == len(loader.dataset)
    )
    return torch.arange(len(loader.dataset), dtype=torch.int32, device="cpu") if whole else None


def _shuffled(loader: data.DataLoader, indices: Tensor) -> data.DataLoader:
    order = indices[torch.randperm(len(indices), dtype=torch.int32, device="cpu")]
    groups = (group.tolist() for group in order.split(loader.batch_size or 1))
    settings = {name: getattr(loader, name) for name in _LOADER_SETTINGS}
    return data.DataLoader(loader.dataset, batch_sampler=groups, **settings)

"""The rows of a user's loader: a bounded sample, and passes in batches of any size."""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from lit_pso.core.collectives import all_gather_object, placement
from lit_pso.core.errors import UserError
from lit_pso.core.seeding import generator, seeded_everything
from lit_pso.data.batch import Batch
from lit_pso.data.splitting import row_hashes

SAMPLE_ROWS, HELD_OUT_ROWS, _SAMPLE_BYTES = 2**16, 2**13, 2**28
_CPU = torch.device("cpu")
UNKNOWN_ROWS = 1_000_000  # The longest pass over a loader that has no length.
_LOADER_SETTINGS = (
    "collate_fn",
    "num_workers",
    "worker_init_fn",
    "prefetch_factor",
    "timeout",
    "multiprocessing_context",
)

log = logging.getLogger(__name__)


class LoaderRows:
    """One loader, read in this device's share.

    A dataset that can be indexed is read in an order of ours, and so is a stream short enough to
    keep. A longer one is read as it comes. Every read has random numbers of its own, so a stream
    that follows from them repeats itself on resuming. Devices that get the same rows share them
    out; those that get different ones keep them.

    Args:
        loader: Gives batches.
        convert: Makes a `Batch` of one.
        name: Keys the random numbers of the sample.
        hold_out: Set a tenth of the rows aside for validation, `HELD_OUT_ROWS` at most.

    Attributes:
        sample: Some of the rows, shuffled, and the same on every device.
        held_out: Likewise those set aside.
        count: The rows in a pass on all devices together. A stream's first pass corrects it.
        head: The first rows of a long stream, in their order.
    """

    def __init__(
        self, loader: Any, convert: Callable[[Any], Batch], name: str, hold_out: bool = False
    ) -> None:
        self._loader, self._convert, self._name = loader, convert, name
        self._kept: Batch | None = None
        self._cursor: tuple[str, int] | None = None
        self._indices = _indices(loader)
        self._skipped, self._barred = 0, np.empty(0, np.uint64)
        self.head: Batch | None = None
        self.batch_size = getattr(loader, "batch_size", None) or 0
        if self._indices is None:
            rows, held_out, count = self._read_stream(hold_out)
        if self._indices is not None:
            order = self._indices[_permutation(len(self._indices), name)]
            aside = min(HELD_OUT_ROWS, math.ceil(len(order) / 10)) if hold_out else 0
            self._indices = order[aside:]
            rows, read = self._bounded(self._indexed(self._indices, self.batch_size, name))
            held_out = self._bounded(self._indexed(order[:aside], 256, name))[0] if aside else rows
            count = (
                len(self._indices) * len(rows) // min(len(self._indices), read * self.batch_size)
            )
        self._own_rows = len(set(all_gather_object(rows.checksum()))) > 1
        self.sample, self.held_out = self._shared(rows), self._shared(held_out)
        self.count = max(all_gather_object(count)) * placement()[1] if self._own_rows else count

    def batch(self, stream: str, step: int, size: int, ordered: bool) -> Batch:
        """A phase's batch for a step. Any step but the next reads the earlier ones again."""
        if self._cursor != (stream, step):
            self._batches = itertools.islice(self._passes(stream, size, ordered), step, None)
        self._cursor = stream, step + 1
        return next(self._batches)

    def one_pass(self, key: str, size: int, ordered: bool) -> Iterator[Batch]:
        """Each row once, on one of the devices. Unless `ordered`, a short last batch is dropped."""
        rank, ranks = (0, 1) if self._own_rows else placement()
        if self._indices is None:
            chunks = self._streamed(key, placement()[0] if self._own_rows else 0)
            if len(self._barred):
                chunks = (
                    c[torch.from_numpy(~np.isin(row_hashes(c.to(_CPU)), self._barred))]
                    for c in chunks
                )
            batches = _rebatched(chunks, size * ranks, self._skipped, ordered)
            return (batch[rank::ranks] for batch in batches)
        order = self._indices
        if not ordered:
            order = order[_permutation(len(order), key)]
            order = order[: len(order) - len(order) % (size * ranks) or None]
        return _rebatched(
            self._indexed(order[rank::ranks], size, key, placement()[0]), size, 0, ordered
        )

    def _passes(self, stream: str, size: int, ordered: bool) -> Iterator[Batch]:
        size = size if ordered else max(1, min(size, self.count // placement()[1]))
        for number in itertools.count():
            batches = self.one_pass(f"{stream}/{number}", size, ordered)
            if ordered:
                yield from self._lockstep_pass(batches, size)
            elif (first := next(batches, None)) is not None:
                yield from itertools.chain([first], batches)
            elif self._indices is None:
                raise UserError("The loader gave no rows when it was read again.")

    def _lockstep_pass(self, batches: Iterator[Batch], size: int) -> Iterator[Batch]:
        """A pass that takes every device as many steps. It finds out where a stream ends."""
        empty, ranks, seen = self.sample[:0], placement()[1], 0
        following, steps = next(batches, empty), math.ceil(self.count / (size * ranks))
        for step in range(steps):
            batch, following = following, next(batches, empty)
            seen += len(batch)
            if self._indices is None and not any(all_gather_object(len(following))):
                each = all_gather_object(seen)
                self.count = ranks * max(each) if self._own_rows else sum(each)
                yield batch
                return
            if self._indices is None and step == steps - 1:
                log.warning(
                    f"Warning: the pass ends after {self.count:,} rows, and the loader has more. "
                    "To use more, give its dataset a __len__."
                )
            yield batch

    def _read_stream(self, hold_out: bool) -> tuple[Batch, Batch, int]:
        """The first rows, those held out, and a count. A short stream is kept, to be indexed."""
        chunks = self._streamed(self._name)
        first = list(itertools.islice(chunks, 1))
        rows, read = self._bounded(itertools.chain(first, chunks))
        self.batch_size = self.batch_size or max(1, len(first[0]))
        ended = all(all_gather_object(next(chunks, None) is None))
        if _has_own_sampler(self._loader):
            if hold_out:
                raise UserError("No rows can be held out from your sampler. Add a val loader.")
        elif ended:
            self._kept, self._indices = rows, torch.arange(len(rows), device="cpu")
        elif isinstance(self._loader, Iterator):
            raise UserError("A fit reads its loader again and again. Use an IterableDataset.")
        self.head = None if ended else rows
        aside = min(HELD_OUT_ROWS, len(rows) // 10) if hold_out and not ended else 0
        if aside and next(self._streamed("again")).checksum() != first[0].checksum():
            # Its order changes, so know the rows by their values, unless those are common.
            hashes, places, copies = np.unique(
                row_hashes(rows), return_index=True, return_counts=True
            )
            self._barred = hashes[(places < aside) & (copies == 1)]
        else:
            self._skipped = aside
        try:
            count = len(rows) if ended else len(rows) * max(read, len(self._loader)) // read
        except TypeError:
            count = UNKNOWN_ROWS + aside
        return rows[aside:], rows[:aside], count - self._skipped

    def _streamed(self, *key: int | str) -> Iterator[Batch]:
        return _seeded_chunks(lambda: map(self._convert, self._loader), *key)

    def _indexed(self, indices: Tensor, size: int, *key: int | str) -> Iterator[Batch]:
        groups = (indices[start : start + size] for start in range(0, len(indices), size))
        if self._kept is not None:
            return map(self._kept.__getitem__, groups)
        settings = {name: getattr(self._loader, name) for name in _LOADER_SETTINGS}
        lists = (group.tolist() for group in groups)
        loader = data.DataLoader(self._loader.dataset, batch_sampler=lists, **settings)
        return _seeded_chunks(lambda: map(self._convert, loader), *key)

    def _bounded(self, chunks: Iterable[Batch]) -> tuple[Batch, int]:
        """The first rows, on the CPU, and the number of chunks that they came in."""
        parts, rows, size = [], 0, 0
        for chunk in chunks:
            parts.append(chunk.to(_CPU))
            rows, size = rows + len(chunk), size + chunk.x.nbytes
            if rows >= SAMPLE_ROWS or size >= _SAMPLE_BYTES:
                break
        if not rows:
            raise UserError(f"The {self._name} loader gives no rows, or too few.")
        return Batch.cat(parts), len(parts)

    def _shared(self, rows: Batch) -> Batch:
        if self._own_rows:
            rows = Batch.cat(all_gather_object(rows[: SAMPLE_ROWS // placement()[1]]))
        return rows[_permutation(len(rows), "sample")]


def _seeded_chunks(start: Callable[[], Iterator[Batch]], *key: int | str) -> Iterator[Batch]:
    """The chunks of an iterator, each made with the random numbers of its place."""
    start = functools.cache(start)
    for index in itertools.count():
        with seeded_everything(*key, index):
            chunk = next(start(), None)
        if chunk is None:
            return
        yield chunk


def _rebatched(chunks: Iterable[Batch], size: int, skipped: int, whole: bool) -> Iterator[Batch]:
    """Batches of one size. The short last one is given if the pass must be `whole`, or is alone."""
    waiting, held, alone = list[Batch](), 0, True
    for chunk in chunks:
        waiting.append(chunk[skipped:])
        skipped = max(0, skipped - len(chunk))
        held += len(waiting[-1])
        if held >= size:
            rows, end = Batch.cat(waiting), held - held % size
            yield from (rows[start : start + size] for start in range(0, end, size))
            waiting, held, alone = [rows[end:]] if held > end else [], held - end, False
    if (whole or alone) and held:
        yield Batch.cat(waiting)


def _indices(loader: Any) -> Tensor | None:
    """The places in a dataset that a loader reads, if it takes each once, in any order."""
    if (
        getattr(type(loader), "__iter__", None) is not data.DataLoader.__iter__
        or loader.batch_size is None
    ):
        return None
    if isinstance(loader.dataset, data.IterableDataset) or _has_own_sampler(loader):
        return None
    if isinstance(loader.sampler, data.SubsetRandomSampler):
        return torch.as_tensor(loader.sampler.indices, device="cpu")
    return torch.arange(len(loader.dataset), dtype=torch.int32, device="cpu")


def _has_own_sampler(loader: Any) -> bool:
    """Whether each pass may take other rows, as by weights, so that none stands for all."""
    if not isinstance(loader, data.DataLoader) or isinstance(loader.dataset, data.IterableDataset):
        return False
    sampler, dataset = loader.sampler, loader.dataset
    if loader.batch_size is None and loader.batch_sampler is not None:
        return True
    if type(sampler) is data.RandomSampler:
        return sampler.replacement or len(sampler) != len(dataset)  # type: ignore[arg-type]
    plain = data.SequentialSampler, data.SubsetRandomSampler, data.DistributedSampler
    return type(sampler) not in plain


def _permutation(count: int, key: str) -> Tensor:
    return torch.randperm(count, generator=generator(key), dtype=torch.int32, device="cpu")

"""Which rows make up each batch. Batches are sliced from tensors, never collated row by row."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from lit_pso.core.collectives import placement
from lit_pso.core.seeding import generator
from lit_pso.data.batch import Batch


@dataclass(frozen=True)
class Round:
    """The training steps up to the next validation, and the batches that they need.

    Attributes:
        stream: Names the random order of the rows, which then depends only on the step.
        steps: The steps' indices.
        batch_size: Rows in a batch on each device. None takes the datamodule's.
        ordered: Give consecutive rows rather than random ones.
        shared: Give every device the batches of a single one.
        accumulate: The batches in each step, which share its rows out as devices do.
    """

    stream: str
    steps: range
    batch_size: int | None = None
    ordered: bool = False
    shared: bool = False
    accumulate: int = 1


@dataclass
class Epochs:
    """An iterable that Lightning starts afresh for each epoch."""

    batches: Callable[[], Iterator[Batch]]

    def __iter__(self) -> Iterator[Batch]:
        return self.batches()


def training_rows(plan: Round, rows: int, size: int, rank: int, ranks: int) -> Iterator[Tensor]:
    """One device's row indices for each step of a round.

    Random batches are of one size on all devices, and go through a fresh permutation on each pass.
    Ordered ones cover each row once in `ceil(rows / (size * ranks))` steps, and then start again.
    """
    together = min(rows, size * ranks)
    if not plan.ordered:
        ranks = min(ranks, rows)  # Devices that would get no row repeat another's.
        rank, together = rank % ranks, together - together % ranks
    per_pass = math.ceil(rows / together) if plan.ordered else rows // together
    for step in plan.steps:
        sweep, index = divmod(step, per_pass)
        start, stop = index * together, min(rows, (index + 1) * together)
        if plan.ordered:
            yield torch.arange(start, stop, device="cpu")[rank::ranks]
        else:
            yield _permutation(rows, plan.stream, sweep)[start:stop][rank::ranks]


@functools.lru_cache(maxsize=1)
def _permutation(rows: int, stream: str, sweep: int) -> Tensor:
    return torch.randperm(rows, generator=generator(stream, sweep), device="cpu")


@dataclass
class EvaluationBatches:
    """One device's share of a split, in order. No row is repeated to even the shares out."""

    split: Batch
    size: int

    def __len__(self) -> int:
        return max(1, math.ceil(len(self.split) / (self.size * placement()[1])))

    def __iter__(self) -> Iterator[Batch]:
        rank, ranks = placement()
        pieces = len(self) * ranks
        for piece in range(rank, pieces, ranks):
            start, stop = (len(self.split) * i // pieces for i in (piece, piece + 1))
            yield self.split[start:stop]


class InputChunk(NamedTuple):
    """Consecutive rows of a file to predict for.

    Attributes:
        rows: Those that are usable, with their positions in the piece as `row`.
        copied: The columns to copy to the output, for all of them.
    """

    rows: Batch
    copied: pd.DataFrame

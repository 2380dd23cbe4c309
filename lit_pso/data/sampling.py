"""Which rows make up each batch. Batches are sliced from tensors, never collated row by row."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from lit_pso.core.collectives import placement
from lit_pso.data.batch import Batch


@dataclass
class TrainingBatches:
    """A loader of so many batches, which a function makes afresh for each epoch."""

    count: int
    epoch: Callable[[], Iterator[Batch]]

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Batch]:
        return self.epoch()


def shuffled_rows(rows: int, size: int, order: torch.Generator) -> Iterator[Tensor]:
    """This device's row indices for an epoch. All batches are of one size, so a few rows wait."""
    rank, ranks = placement()
    ranks = min(ranks, rows)  # Devices that would get no row repeat another's.
    together = min(rows, size * ranks) // ranks * ranks
    shuffled = torch.randperm(rows, generator=order, device="cpu")[: rows - rows % together]
    return (batch[rank % ranks :: ranks] for batch in shuffled.split(together))


def every_row(rows: int, size: int) -> Iterator[Tensor]:
    """This device's row indices for a closed-form pass, which counts each row once."""
    rank, ranks = placement()
    return (batch[rank::ranks] for batch in torch.arange(rows, device="cpu").split(size * ranks))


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

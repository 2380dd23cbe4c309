"""The base of datamodules that hold two samples, for their ratio."""

import functools
from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from lit_pso.data.batch import Batch
from lit_pso.data.datamodule import InMemoryDataModule, Split
from lit_pso.data.splitting import row_hashes, split_together
from lit_pso.errors import UserError

_SIDES = "numerator", "denominator"
_MIN_ROWS = 10


class TwoSamples(InMemoryDataModule):
    """A numerator's and a denominator's rows, with `y` 1 for the first and 0 for the second.

    Each is split by itself, but a row that is in both stays in one split. A training batch has
    `batch_size` rows of each, however the samples' sizes differ.

    Attributes:
        fractions: The shares of the rows kept for validation and for testing.
    """

    fractions: tuple[float, float] = 0.1, 0.1

    @abstractmethod
    def read(self) -> tuple[Tensor, Tensor]:
        """The numerator's and the denominator's rows, to be split."""

    def read_held_out(self, name: Split, side: str) -> Tensor | None:
        """The numerator's or the denominator's rows of a split, if it has data of its own."""
        return None

    @functools.cached_property
    def samples(self) -> tuple[Tensor, Tensor]:
        """All rows of the numerator, and of the denominator."""
        samples = self.read()
        for side, rows in zip(_SIDES, samples, strict=True):
            if len(rows) < _MIN_ROWS:
                raise UserError(f"The {side} has {len(rows)} rows, and a fit needs {_MIN_ROWS}.")
        return samples

    def make_split(self, name: Split) -> Batch:
        up, down = (self._side(name, index) for index in range(2))
        return Batch(torch.cat([up, down]), (torch.arange(len(up) + len(down)) < len(up)).long())

    def training_batch(self, rows: Tensor, noise: torch.Generator) -> Batch:
        ups, downs = (len(shares["train"]) for shares in self._shares)
        ranges = (0, ups), (ups, ups + downs)
        drawn = [torch.randint(*r, rows.shape, generator=noise, device="cpu") for r in ranges]
        return super().training_batch(torch.cat(drawn), noise)

    def _side(self, name: Split, index: int) -> Tensor:
        rows = self.read_held_out(name, _SIDES[index])
        rows = self.samples[index][self._shares[index][name]] if rows is None else rows
        if not len(rows):
            raise UserError(
                f"The {_SIDES[index]} has no {name} rows. Give more different rows, or fit with a "
                f"larger --data.{name}_fraction."
            )
        return rows

    @functools.cached_property
    def _shares(self) -> list[dict[str, Tensor]]:
        hashes = [row_hashes(Batch(rows)) for rows in self.samples]
        self.require_same_rows(np.concatenate([hashes[0], 3 * hashes[1]]))
        return split_together(hashes, *self.fractions, self.seed)

"""From cells to numbers. A cell that cannot be used is named, never guessed at."""

import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import torch

from lit_pso.core.errors import UserError
from lit_pso.data.batch import Batch
from lit_pso.data.coding import coded
from lit_pso.data.columns import find_column, has_column, locate, with_own_header
from lit_pso.data.inspection import checked_weights, require_bounds
from lit_pso.data.sampling import InputChunk
from lit_pso.data.schema import Column, Schema
from lit_pso.data.values import are_empty, cells_of, problem_with, values_of
from lit_pso.io.images import read_images
from lit_pso.io.tables.reading import Format, Sheet, read_pieces, with_row_numbers

Missing = Literal["error", "drop", "keep"]

_LARGEST = 1e100  # Past this, a variance would overflow.

log = logging.getLogger(__name__)


def cells_like(sheet: Sheet, schema: Schema, missing: Missing, weight: str | int | None) -> Batch:
    """A sheet's usable rows, as cells of the schema's columns. `row` has their numbers."""
    sheet, columns = with_own_header(sheet, schema), [*schema.inputs, *schema.targets]
    placed = list(zip(locate(sheet, schema, columns), columns, strict=True))
    count, faults, numbers = len(schema.inputs), _Faults(missing), sheet.cells.index
    rows = _encode(sheet, placed[:count], placed[count:], faults, numbers.to_numpy())
    faults.report()
    require_bounds(rows, schema, sheet.source)
    if weight is not None and has_column(sheet, weight) and rows.row is not None:
        position = find_column(sheet, weight, "--data.weight")
        values = values_of(sheet, position, Column(""))[numbers.get_indexer(rows.row.numpy())]
        where = f"{sheet.source}, column {sheet.names[position]!r}"
        rows.weight = checked_weights(torch.from_numpy(values), where, rows.row)
    return rows


def read_image_input(path: Path, shape: Sequence[int], keep: Sequence[str | int]) -> InputChunk:
    """The images to predict for, and a table of their file names if they have any."""
    if set(keep) - {"file"}:
        raise UserError("Images have no columns for --keep. A folder's file names are written.")
    pixels, _, files = read_images(path, shape)
    copied = pd.DataFrame({"file": files} if files else None, index=range(len(pixels)))
    return InputChunk(Batch(pixels, row=torch.arange(len(pixels))), copied)


def read_input(
    path: Path, form: Format, schema: Schema, keep: Sequence[str | int], missing: Missing
) -> Iterator[InputChunk]:
    """A file to predict for, piece by piece, with its `keep` columns.

    A row of empty cells keeps its place. At the file's end it is padding, unless rows are dropped.
    """
    sheets, faults = read_pieces(path, form), _Faults(missing)
    top = with_own_header(next(sheets), schema)
    kept = list(dict.fromkeys(find_column(top, name, "--keep") for name in keep))
    placed = list(zip(locate(top, schema, schema.inputs), schema.inputs, strict=True))
    empties, drop = 0, missing == "drop"
    sheets = itertools.chain([top], sheets)
    for sheet, numbers in with_row_numbers(sheets, drop and path.suffix != ".xlsx"):
        empties += len(numbers) - len(sheet.cells)
        rows = _encode(sheet, placed, [], faults, numbers.get_indexer(sheet.cells.index))
        if drop or not faults.unusable:  # Or else only count the faults.
            copied = sheet.as_written(numbers)[kept].set_axis([top.names[i] for i in kept], axis=1)
            yield InputChunk(coded(rows, schema), copied)
    faults.report()
    if empties:
        log.warning(f"{path}: {empties:,} rows have only empty cells, and so has their output.")


class _Faults:
    """Counts a file's unusable rows, and keeps the first one's problem."""

    def __init__(self, missing: Missing) -> None:
        self.missing = missing
        self.rows = self.unusable = self.targetless = self._in_column = self._place = 0
        self.strangers: set[str] = set()
        self._problem = ""

    def add(self, sheet: Sheet, used: Sequence[tuple[int, Column]], bad: np.ndarray) -> None:
        """Take note of more rows, given which of their used cells are bad."""
        if bad.any() and not self.unusable:
            row, self._place = np.argwhere(bad)[0]
            self._problem = problem_with(sheet, row, *used[self._place])
        self.rows += len(bad)
        self.unusable += bad.any(1).sum()
        self._in_column += bad[:, self._place].sum()

    def report(self) -> None:
        """Refuse the file if it has any, unless they are to be dropped. Say what was let pass."""
        problem, count = self._problem, f"{self.unusable:,} of {self.rows:,} rows"
        if self._in_column == self.rows > 9:
            raise UserError(f"{problem}, and no row of that column is usable. Mend or exclude it.")
        if self.unusable and self.missing != "drop":
            gap = re.search(r": the (cell is empty|value is missing)", problem)
            other = ", or --data.missing keep to use them" if gap and self.missing != "keep" else ""
            raise UserError(
                f"{problem}. Mend it, or pass --data.missing drop to leave out such rows ({count})"
                f"{other}."
            )
        if self.unusable:
            log.info(f"Leaving out {count}. The first: {problem}.")
        if self.targetless:
            log.info(f"Leaving out {self.targetless:,} rows that have no target.")
        if self.strangers:
            log.warning(
                f"Warning: the fit never saw these labels, so it knows nothing about them: "
                f"{', '.join(sorted(self.strangers)[:6])}."
            )


def _encode(
    sheet: Sheet,
    inputs: Sequence[tuple[int, Column]],
    targets: Sequence[tuple[int, Column]],
    faults: _Faults,
    row: np.ndarray,
) -> Batch:
    """The cells of the columns at the given positions, in the rows that are usable."""
    used = [*inputs, *targets]
    values = np.stack([values_of(sheet, *place) for place in used], 1)
    bad = ~(np.abs(values) < _LARGEST)
    unseen = np.zeros((len(bad), len(inputs)), bool)
    usable = ~bad[:, len(inputs) :].any(1)
    for index in np.flatnonzero(bad.any(0)):
        position, column = used[index]
        gaps = are_empty(cells := cells_of(sheet, position))
        if index < len(inputs) and column.categories:
            unseen[:, index] = bad[:, index] & ~gaps
            strangers = cells[unseen[:, index]].unique()[:6]
            faults.strangers |= {f"{str(label)[:40]!r} in {column.name!r}" for label in strangers}
            bad[:, index] &= gaps
        if faults.missing == "keep":
            bad[:, index] &= ~gaps
    faults.add(sheet, used, bad)
    faults.targetless += (~usable & ~bad.any(1)).sum()
    usable &= ~bad.any(1)
    x, y = torch.from_numpy(values[usable]).tensor_split([len(inputs)], 1)
    y = y[:, 0].long() if targets and targets[0][1].categories else y.contiguous()
    rows = Batch(x.contiguous(), y if targets else None, row=torch.from_numpy(row[usable]))
    rows.unseen = torch.from_numpy(unseen[usable]) if unseen.any() else None
    return rows

"""From cells to numbers. A cell that cannot be used is named, never guessed at."""

import dataclasses
import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from lit_pso.data.batch import Batch
from lit_pso.data.batches import Piece
from lit_pso.data.schema import Column, Schema
from lit_pso.data.tables.columns import find_column, locate, with_own_header
from lit_pso.data.tables.layout import SAMPLE_ROWS, is_missing, is_number
from lit_pso.data.tables.reading import Format, Sheet, read_pieces
from lit_pso.errors import UserError

MAX_CATEGORIES = 500
_LARGEST = 1e100  # Past this, a variance would overflow.

log = logging.getLogger(__name__)


def holds_text(sheet: Sheet, position: int) -> bool:
    """Whether a column is text, rather than numbers with some bad cells among them."""
    cells = sheet.cells.iloc[:, position]
    if cells.dtype.kind == "f":
        return False
    sample = cells.iloc[:: len(cells) // (10 * SAMPLE_ROWS) + 1]
    sample = sample[~is_missing(sample)]
    # Grouped digits are numbers too, to be refused as such rather than taken for categories.
    grouped = sample.str.fullmatch(r"[+-]?\d{1,3}(?:[,.' \xa0]\d{3})+(?:[.,]\d+)?")
    return bool((is_number(sample) | grouped).sum() < len(sample) / 2)


def find_categories(sheet: Sheet, position: int, remedy: str) -> list[str]:
    """A column's distinct values. One with too many is refused, as an identifier."""
    labels = _labels(sheet, position, holds_text(sheet, position))
    values = sorted(set(labels.unique()) - {""})
    if len(values) > min(MAX_CATEGORIES, max(2, len(labels) / 2)):
        raise UserError(
            f"{sheet.source}: column {sheet.names[position]!r} has {len(values):,} different "
            f"values in {len(labels):,} rows, such as {values[0]!r}, so it looks like an "
            f"identifier or a measurement, not a category. {remedy}"
        )
    spellings = Counter(value.casefold().rstrip(".") for value in values)
    if alike := [value for value in values if spellings[value.casefold().rstrip(".")] > 1]:
        log.warning(f"Column {sheet.names[position]!r}: {alike[:6]} count as different values.")
    if is_number(pd.Series(values, dtype=labels.dtype), ".").all():
        values.sort(key=float)
    return values


def encode_like(sheet: Sheet, schema: Schema, drop: bool) -> Batch:
    """A sheet's usable rows, as the schema's inputs and targets."""
    sheet, columns = with_own_header(sheet, schema), [*schema.inputs, *schema.targets]
    placed = list(zip(locate(sheet, schema, columns), columns, strict=True))
    count, faults = len(schema.inputs), _Faults()
    rows = _encode(sheet, placed[:count], placed[count:], faults)
    faults.report(drop)
    return Batch(rows.x, rows.y)


def read_input(
    path: Path, form: Format, schema: Schema, keep: Sequence[str | int], drop: bool
) -> Iterator[Piece]:
    """A file to predict for, piece by piece, with its `keep` columns."""
    sheets, faults = read_pieces(path, form), _Faults()
    top = with_own_header(next(sheets), schema)
    kept = [find_column(top, name, "--keep") for name in keep]
    placed = list(zip(locate(top, schema, schema.inputs), schema.inputs, strict=True))
    for sheet in itertools.chain([top], sheets):
        rows = _encode(dataclasses.replace(top, cells=sheet.cells), placed, [], faults)
        if drop or not faults.unusable:  # Otherwise the rest is read only to count its faults.
            copied = sheet.cells.iloc[:, kept].set_axis([top.names[i] for i in kept], axis=1)
            yield Piece(rows, copied.reset_index(drop=True))
    faults.report(drop)
    if blank := sheet.cells.index[-1] - top.cells.index[0] + 1 - faults.rows:
        log.warning(f"{path}: {blank:,} blank rows get no row in the output. See --keep.")


def decode(x: torch.Tensor, schema: Schema) -> pd.DataFrame:
    """Rows of `x` as a table, with text in place of one-hot columns."""
    places = x.cpu().split([len(column.categories or [0]) for column in schema.inputs], dim=1)
    cells = [
        np.array(column.categories)[part.argmax(1).numpy()] if column.categories else part[:, 0]
        for column, part in zip(schema.inputs, places, strict=True)
    ]
    return pd.DataFrame(dict(zip((column.name for column in schema.inputs), cells, strict=True)))


class _Faults:
    """Counts a file's unusable rows, and keeps the first one's problem."""

    def __init__(self) -> None:
        self.rows = self.unusable = self._in_column = self._place = 0
        self._problem = ""

    def add(self, sheet: Sheet, used: Sequence[tuple[int, Column]], bad: np.ndarray) -> None:
        """Take note of more rows, given which of their used cells are bad."""
        if bad.any() and not self.unusable:
            row, self._place = np.argwhere(bad)[0]
            self._problem = _problem(sheet, row, *used[self._place])
        self.rows += len(bad)
        self.unusable += bad.any(1).sum()
        self._in_column += bad[:, self._place].sum()

    def report(self, drop: bool) -> None:
        """Refuse the file if it has any, or with `drop`, say how many."""
        problem, count = self._problem, f"{self.unusable:,} of {self.rows:,} rows"
        if self._in_column == self.rows > 9:
            raise UserError(f"{problem}, and no row of that column is usable. Mend or exclude it.")
        if self.unusable and not drop:
            raise UserError(
                f"{problem}. Mend it, or pass --data.missing drop to leave out such rows ({count})."
            )
        if self.unusable:
            log.info(f"Leaving out {count}. The first: {problem}.")


def _encode(
    sheet: Sheet,
    inputs: Sequence[tuple[int, Column]],
    targets: Sequence[tuple[int, Column]],
    faults: _Faults,
) -> Batch:
    """Encode the columns at the given positions. `row` gives the rows that were usable."""
    used = [*inputs, *targets]
    values = [_values(sheet, position, column) for position, column in used]
    bad = np.stack([np.isnan(column) for column in values], 1)
    faults.add(sheet, used, bad)
    unusable = bad.any(1)
    kept = [torch.from_numpy(column[~unusable]) for column in values]
    x = [
        torch.eye(len(column.categories), dtype=t.dtype)[t.long()] if column.categories else t
        for t, (_, column) in zip(kept, inputs, strict=False)
    ]
    y = None
    if targets:
        y = kept[-1].long() if targets[0][1].categories else torch.stack(kept[len(inputs) :], 1)
    return Batch(torch.column_stack(x), y, row=torch.from_numpy(np.flatnonzero(~unusable)))


def _labels(sheet: Sheet, position: int, words: bool) -> pd.Series:
    """A column as text. Spellings that look the same are one label, as are 1.0 and 1."""
    text = sheet.cells.iloc[:, position].astype("string[pyarrow]").fillna("")
    if words:
        return text.str.normalize("NFKC").str.replace(r"\s+", " ", regex=True)
    return text.mask(is_missing(text), "").str.replace(r"[.,]0+$", "", regex=True)


def _values(sheet: Sheet, position: int, column: Column) -> np.ndarray:
    """Numbers or category indices, with NaN where a cell is unusable."""
    cells = sheet.cells.iloc[:, position]
    if column.categories:
        find = pd.Index(column.categories).get_indexer
        indices = find(_labels(sheet, position, words=True))
        if (indices < 0).any():
            indices = np.where(indices < 0, find(_labels(sheet, position, words=False)), indices)
        return np.where(indices < 0, np.nan, indices)
    if cells.dtype.kind != "f":
        cells = cells.str.replace("\N{MINUS SIGN}", "-", regex=False)
        cells = cells.where(is_number(cells, sheet.decimal)).str.replace(",", ".", regex=False)
        cells = cells.astype("double[pyarrow]")
    numbers = cells.to_numpy(np.float64, na_value=np.nan)
    return np.where(np.abs(numbers) < _LARGEST, numbers, np.nan)


def _problem(sheet: Sheet, row: int, position: int, column: Column) -> str:
    cell = pd.Series([str(sheet.cells.iat[row, position])], dtype="string[pyarrow]")
    shown = repr(cell[0][:40])
    if not cell[0]:
        cause = "the cell is empty"
    elif column.categories:
        cause = f"{shown} is not one of the values in the training file"
    elif is_missing(cell)[0]:
        cause = f"the value is missing ({shown})"
    elif cell[0].lower().lstrip("+-") in ("inf", "infinity") or is_number(cell, sheet.decimal)[0]:
        cause = f"{shown} is infinite or too large"
    elif is_number(cell)[0]:
        cause = f"{shown} is not a number where --data.decimal is {sheet.decimal!r}"
    else:
        cause = f"{shown} is not a number"
    where = f"row {sheet.cells.index[row]}, column {sheet.names[position]!r}"
    return f"{sheet.source}, {where}: {cause}"

"""Rows of which only some cells are known."""

import difflib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lit_pso.core.errors import UserError
from lit_pso.data.coding import written
from lit_pso.data.columns import has_column, locate, with_own_header
from lit_pso.data.schema import Column, Schema
from lit_pso.data.values import are_empty, cells_of, problem_with, values_of
from lit_pso.io.tables.numbers import parts
from lit_pso.io.tables.reading import TEXT, Format, Sheet, read_pieces, with_row_numbers

# What a format with a type for numbers can hold as one: no unit, no leading zero, no lost digit.
_PLAIN = r"-?(0|[1-9]\d{0,14})([.,]\d+)?([eE][+-]?\d+)?"


@dataclass(frozen=True)
class Partial:
    """A piece of a file.

    Attributes:
        x: The cells of the model's columns, with NaN for an empty or absent one.
        own: The file's own columns, as written. Those that the model knows have its names.
        marks: The decimal marks of those.
        date_formats: How they write their dates.
        plain: The names of those that hold plain numbers.
    """

    x: Tensor
    own: pd.DataFrame
    marks: dict[str, str]
    date_formats: dict[str, str]
    plain: set[str]

    def repeated(self, count: int) -> "Partial":
        """Each row several times."""
        own = self.own.loc[self.own.index.repeat(count)].reset_index(drop=True)
        return replace(self, x=self.x.repeat_interleave(count, 0), own=own)

    def filled(self, cells: Tensor, schema: Schema, as_text: bool) -> pd.DataFrame:
        """The file's columns with `cells` in their gaps, then those of the model that it lacks.

        Known cells stay as they are written. Unless `as_text`, plain numbers become numbers.
        """
        table = self.own.copy()
        columns = zip(
            schema.inputs, self.x.T.isnan().numpy(), cells.T.numpy(force=True), strict=True
        )
        for column, gaps, values in columns:
            name = column.name
            form = self.date_formats.get(name, column.date_format)
            new = written(values, replace(column, date_format=form), rounded=gaps)
            if name in table and (as_text or name not in self.plain):
                own, new = table[name].astype(TEXT), new.astype(TEXT)
                if not (column.categories or column.date_format):
                    new = _spelled_like(own[~gaps], new, self.marks.get(name, "."))
                new = own.mask(gaps, new)
            table[name] = new
        return table


def read_partial(path: Path, form: Format, schema: Schema) -> Iterator[Partial]:
    """A file piece by piece. A cell that is neither usable nor empty is refused."""
    sheets = read_pieces(path, form)
    top = with_own_header(next(sheets), schema)
    named = [column for column in schema.inputs if top.has_header and has_column(top, column.name)]
    present = named or schema.inputs
    places = dict(
        zip((column.name for column in present), locate(top, schema, present), strict=True)
    )
    _refuse_misspellings(top, schema, places)
    names = dict(enumerate(top.names)) | {position: name for name, position in places.items()}
    plain = {c.name for c in present if _is_plain(top, places[c.name], c)}
    for sheet, rows in with_row_numbers(itertools.chain([top], sheets)):
        values = {c.name: _values(sheet, places[c.name], c) for c in present}
        cells = pd.DataFrame(values, sheet.cells.index)
        cells = cells.reindex(rows, columns=[c.name for c in schema.inputs])
        own = sheet.as_written(rows).rename(columns=names)
        marks, formats = (
            {names[i]: how[i] for i in places.values() if i in how}
            for how in (sheet.marks, sheet.date_formats)
        )
        yield Partial(torch.tensor(cells.to_numpy(np.float64)), own, marks, formats, plain)


def _is_plain(sheet: Sheet, position: int, column: Column) -> bool:
    if column.categories or column.date_format:
        return False
    cells = cells_of(sheet, position)
    return cells.dtype.kind == "f" or bool((are_empty(cells) | cells.str.fullmatch(_PLAIN)).all())


def _spelled_like(known: pd.Series, numbers: pd.Series, mark: str) -> pd.Series:
    """Numbers with a column's decimal mark, and with the unit of its first known cell."""
    numbers = numbers.str.replace(".", mark)
    first = parts(known.iloc[0].strip()) if len(known) else None
    return first.before + numbers + first.after if first else numbers


def _refuse_misspellings(top: Sheet, schema: Schema, places: dict[str, int]) -> None:
    """A column under another name would pass for absent, and its cells would be made up."""
    absent = {c.name.casefold(): c.name for c in schema.inputs if c.name not in places}
    for position, name in enumerate(top.names):
        is_new = position not in places.values() and name not in schema.file_columns
        if is_new and (close := difflib.get_close_matches(name.casefold(), absent, 1, 0.65)):
            raise UserError(
                f"{top.source} has a column {name!r}, but none named {absent[close[0]]!r}. "
                "Give it that name or, if it is another thing, a name less like it."
            )


def _values(sheet: Sheet, position: int, column: Column) -> np.ndarray:
    values, cells = values_of(sheet, position, column), cells_of(sheet, position)
    if (bad := ~np.isfinite(values) & ~are_empty(cells)).any():
        raise UserError(
            f"{problem_with(sheet, int(bad.argmax()), position, column)}. Mend or empty it."
        )
    return values

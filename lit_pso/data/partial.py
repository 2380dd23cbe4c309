"""Rows of which only some cells are known."""

import difflib
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lit_pso.core.errors import UserError
from lit_pso.data.columns import has_column, locate, with_own_header
from lit_pso.data.encoding import cells_of, problem_with, values_of
from lit_pso.data.schema import Column, Schema
from lit_pso.io.tables.layout import MISSING
from lit_pso.io.tables.reading import TEXT, Format, Sheet, read_pieces


def read_partial(path: Path, form: Format, schema: Schema) -> Iterator[tuple[Tensor, pd.DataFrame]]:
    """A file piece by piece: its cells, with NaN for absent ones too, and the file's own columns.

    Those that the model knows get its names. A cell that is neither usable nor empty is refused.
    """
    sheets = read_pieces(path, form)
    top = with_own_header(next(sheets), schema)
    named = [column for column in schema.inputs if top.has_header and has_column(top, column.name)]
    present = named or schema.inputs
    places = dict(
        zip((column.name for column in present), locate(top, schema, present), strict=True)
    )
    _refuse_misspellings(top, schema, places)
    names = dict(enumerate(top.names)) | {position: name for name, position in places.items()}
    waiting = list[int]()
    for sheet in itertools.chain([top], sheets):
        filled, waiting = sheet.cells.index, [*waiting, *sheet.empty]
        end = max(filled[-1:], default=0)  # Empty rows at the file's end are padding.
        rows = filled.union(pd.Index([n for n in waiting if n < end], dtype=int))
        waiting = [n for n in waiting if n > end]
        values = {c.name: _values(sheet, places[c.name], c) for c in present}
        cells = pd.DataFrame(values, filled).reindex(rows, columns=[c.name for c in schema.inputs])
        own = sheet.cells.reindex(rows).rename(columns=names).reset_index(drop=True)
        yield torch.tensor(cells.to_numpy(np.float64)), own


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
    empty = cells.astype(TEXT).fillna("").str.lower().isin(MISSING).to_numpy(bool)
    if (bad := ~np.isfinite(values) & ~empty).any():
        raise UserError(
            f"{problem_with(sheet, int(bad.argmax()), position, column)}. Mend or empty it."
        )
    return values

"""A caller's dataframe, whose columns go by their names."""

import logging
import re
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lit_pso.core.errors import UserError
from lit_pso.core.tensors import as_tensor
from lit_pso.data.coding import to_features
from lit_pso.data.columns import find_column, has_column
from lit_pso.data.describing import Declared
from lit_pso.data.schema import Column, Schema
from lit_pso.data.values import values_of
from lit_pso.io.tables.reading import Sheet, frame_sheet

log = logging.getLogger(__name__)


def column_names(values: Any) -> list[str] | None:
    """A dataframe's names, or a series's one, if they are text and differ."""
    names = [values.name] if isinstance(values, pd.Series) else list(getattr(values, "columns", []))
    named = names and all(isinstance(name, str) for name in names)
    return names if named and len(set(names)) == len(names) else None


def frame_cells(values: Tensor | ArrayLike, stem: str) -> tuple[Tensor, list[Column]]:
    """A caller's rows as (N, columns) cells, and their columns. Unnamed ones are numbered."""
    if isinstance(values, pd.DataFrame | pd.Series) and not _all_numbers(pd.DataFrame(values)):
        sheet = frame_sheet(pd.DataFrame(values))
        columns = [Declared().column([(sheet, i)], "Leave it out.") for i in sheet.cells]
        return _cells(sheet, columns)[0], columns
    names = column_names(values)
    if isinstance(values, pd.DataFrame | pd.Series):
        values = values.astype(float)
    cells = as_tensor(values).detach().to("cpu", torch.float64, copy=True)
    cells = cells.reshape(len(cells), -1)
    return cells, list(map(Column, names or [f"{stem}{i}" for i in range(cells.shape[1])]))


def by_name(values: Tensor | ArrayLike, schema: Schema, unseen: float | None = np.nan) -> Tensor:
    """The columns of a dataframe, or of one of its rows, in the schema's order and coding.

    What has no names, or none of these, goes by position. A label that the fit never saw gets the
    cell `unseen`, or is refused if that is None.
    """
    if isinstance(values, pd.Series) and column_names(row := values.to_frame().T):
        return by_name(row.infer_objects(), schema, unseen)[0]
    if isinstance(values, pd.Series) or not column_names(values):
        return as_tensor(values)
    frame: Any = values if isinstance(values, pd.DataFrame) else pd.DataFrame(values)
    sheet, columns = frame_sheet(frame[:0]), schema.inputs
    plain = not any(c.categories or c.date_format or c.gaps for c in columns)
    names = [name for column in columns for name in column.feature_names]
    if list(frame.columns) == names and (plain or len(names) > len(columns)):
        return as_tensor(frame)
    present = [has_column(sheet, column.name) for column in columns]
    unnamed = all(re.fullmatch(r"(x|given)?\d+", column.name) for column in columns)
    if not (present and all(present)) and unnamed:
        return as_tensor(frame)
    if not any(present) or _encoded(frame, columns):
        listed = ", ".join(column.name for column in columns[:20])
        log.warning(f"Warning: the dataframe lacks some of {listed}, so it goes by position.")
        return as_tensor(frame)
    frame = frame.iloc[:, [find_column(sheet, column.name, "the model") for column in columns]]
    if plain and not frame.isna().any(axis=None):
        return as_tensor(frame)
    cells, empty = _cells(frame_sheet(frame), columns, unseen)
    if schema.coding != "features":
        return cells
    # A gap of a kind that the fit never saw is not guessed at.
    strange = (empty & ~torch.tensor([column.gaps for column in columns])).any(1, True)
    return to_features(cells, columns).masked_fill(strange, torch.nan)


def with_columns(values: Any, names: list[str]) -> Any:
    """A dataframe that has some of these columns, with empty ones for the rest."""
    if not isinstance(values, pd.DataFrame) or not column_names(values):
        return values
    sheet = frame_sheet(values[:0])
    absent = [name for name in names if not has_column(sheet, name)]
    return values.assign(**dict.fromkeys(absent, np.nan)) if absent != names else values


def _all_numbers(frame: pd.DataFrame) -> bool:
    return all(dtype.kind in "biuf" for dtype in frame.infer_objects().dtypes)


def _encoded(frame: pd.DataFrame, columns: list[Column]) -> bool:
    """Whether the caller has one-hot encoded the categories, under names of their own."""
    width = sum(len(column.feature_names) for column in columns)
    return frame.shape[1] == width and any(c.categories and c.name not in frame for c in columns)


def _cells(
    sheet: Sheet, columns: list[Column], unseen: float | None = None
) -> tuple[Tensor, Tensor]:
    """The (N, columns) cells, and the mask of those that are empty."""
    found, empty = [], []
    for position, column in enumerate(columns):
        cells = sheet.cells[position]
        if not column.categories and cells.dtype.kind != "f":
            sheet.cells[position] = cells = cells.replace({"True": "1", "False": "0"})
        values = values_of(sheet, position, column)
        if (bad := np.isnan(values) & cells.notna() & (cells.astype(str) != "")).any():
            what = "one of the training values" if column.categories else "a number or a date"
            problem = f"Column {column.name!r}: {cells[bad].iloc[0]!r} is not {what}."
            if unseen is None or not column.categories:
                raise UserError(problem)
            log.warning(f"Warning: {problem} The model knows nothing about it.")
        empty.append(np.isnan(values) & ~bad)
        found.append(np.where(bad, unseen or 0, values))
    return torch.from_numpy(np.stack(found, 1)), torch.from_numpy(np.stack(empty, 1))

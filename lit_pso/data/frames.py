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
from lit_pso.data.columns import find_column, has_column
from lit_pso.data.schema import Column, Schema
from lit_pso.io.tables.labels import category_indices
from lit_pso.io.tables.reading import Format, frame_sheet

log = logging.getLogger(__name__)


def column_names(values: Any) -> list[str] | None:
    """A dataframe's names, or a series's one, if they are text and differ."""
    names = [values.name] if isinstance(values, pd.Series) else list(getattr(values, "columns", []))
    named = names and all(isinstance(name, str) for name in names)
    return names if named and len(set(names)) == len(names) else None


def by_name(values: Tensor | ArrayLike, columns: list[Column]) -> Tensor:
    """The columns of a dataframe, or of one of its rows, in order and one-hot encoded.

    What has no names, or none of these, goes by position.
    """
    if isinstance(values, pd.Series) and column_names(row := values.to_frame().T):
        return by_name(row.infer_objects(), columns)[0]
    if isinstance(values, pd.Series) or not column_names(values):
        return as_tensor(values)
    frame: Any = values if isinstance(values, pd.DataFrame) else pd.DataFrame(values)
    sheet = frame_sheet("The dataframe", frame[:0], Format())
    if list(frame.columns) == Schema(columns).feature_names:
        return as_tensor(frame)
    present = [has_column(sheet, column.name) for column in columns]
    unnamed = all(re.fullmatch(r"(x|given)?\d+", column.name) for column in columns)
    if not (present and all(present)) and unnamed:
        return as_tensor(frame)
    if not any(present) or _encoded(frame, columns):
        names = ", ".join(column.name for column in columns[:20])
        log.warning(f"Warning: the dataframe lacks some of {names}, so it goes by position.")
        return as_tensor(frame)
    found = [frame.iloc[:, find_column(sheet, column.name, "the model")] for column in columns]
    return torch.column_stack([_encode(*pair) for pair in zip(found, columns, strict=True)])


def _encoded(frame: pd.DataFrame, columns: list[Column]) -> bool:
    """Whether the caller has one-hot encoded the categories, under names of their own."""
    width = sum(len(column.categories or [0]) for column in columns)
    return frame.shape[1] == width and any(c.categories and c.name not in frame for c in columns)


def _encode(cells: pd.Series, column: Column) -> Tensor:
    if not column.categories:
        return as_tensor(cells)
    indices = category_indices(cells, column.categories)
    if np.isnan(indices).any():
        unknown = cells.iloc[np.isnan(indices).argmax()]
        raise UserError(f"Column {column.name!r}: {unknown!r} is not one of the training values.")
    return torch.eye(len(column.categories), dtype=torch.float64)[indices.astype(int)]

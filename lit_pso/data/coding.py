"""Between a table's cells, one for each column, and the `x` that a model's schema asks for."""

import dataclasses

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lit_pso.data.batch import Batch
from lit_pso.data.schema import Column, Schema
from lit_pso.io.tables.dates import from_days


def coded(rows: Batch, schema: Schema) -> Batch:
    """Rows of cells, in the schema's coding."""
    if schema.coding != "features" or rows.x.ndim != 2:
        return rows
    return dataclasses.replace(rows, x=to_features(rows.x, schema.inputs))


def to_features(cells: Tensor, columns: list[Column]) -> Tensor:
    """One-hot encode the categories, and fill and flag the empty cells.

    An unknown label in a column with no such flag is an even mix of the known ones. All zeros would
    break the sum of one that every training row has, and a model could make anything of that.

    Example:
        >>> columns = [Column("a", gaps=True, fill=7), Column("b", ["no", "yes"])]
        >>> to_features(torch.tensor([[torch.nan, 1.0]]), columns)
        tensor([[7., 1., 0., 1.]])
    """
    if not any(column.categories or column.gaps for column in columns) and not cells.isnan().any():
        return cells
    parts = []
    for column, values in zip(columns, cells.split(1, -1), strict=True):
        if column.categories:
            count = len(column.categories)
            one_hot = (values == torch.arange(count, device=cells.device)).to(cells.dtype)
            parts.append(one_hot.masked_fill(values.isnan(), 0 if column.gaps else 1 / count))
        else:
            parts.append(values.masked_fill(values.isnan(), column.fill))
        parts += [values.isnan()] * column.gaps
    return torch.cat([part.to(cells.dtype) for part in parts], -1)


def to_cells(features: Tensor, columns: list[Column]) -> Tensor:
    """The inverse of `to_features`."""
    cells, places = [], features.split([len(column.feature_names) for column in columns], -1)
    for column, part in zip(columns, places, strict=True):
        values = part[..., : len(column.categories or [0])]
        own = values.argmax(-1).to(part.dtype) if column.categories else values[..., 0]
        if values.shape[-1] > 1:  # An even mix is no label.
            own = own.masked_fill((values == values[..., :1]).all(-1), torch.nan)
        cells.append(own.masked_fill(part[..., -1] > 0.5, torch.nan) if column.gaps else own)
    return torch.stack(cells, -1)


def decode(x: Tensor, schema: Schema) -> pd.DataFrame:
    """Rows of `x` as the file would write them: labels, dates, and numbers on their grid.

    Conditions are not rounded, since the caller chose them.
    """
    cells = to_cells(x, schema.inputs) if schema.coding == "features" else x
    columns = enumerate(zip(schema.inputs, cells.numpy(force=True).T, strict=True))
    return pd.DataFrame({c.name: written(v, c, i >= schema.given) for i, (c, v) in columns})


def on_step(values: np.ndarray, column: Column) -> np.ndarray:
    """One column's cells, rounded to its step unless they are at a spike."""
    if not column.step:
        return values
    snapped = (values / column.step).round() * column.step
    snapped = snapped if column.date_format else snapped.round(7) + 0.0
    return np.where(np.isin(values, column.spikes), values, snapped)


def written(values: np.ndarray, column: Column, rounded: bool | np.ndarray = True) -> pd.Series:
    """One column's cells, some or all of them put on its grid. NaN gives an empty one."""
    if column.categories:
        codes = np.nan_to_num(values, nan=-1).astype(int)
        return pd.Series(pd.Categorical.from_codes(codes, column.categories)).astype(object)
    values = np.where(rounded, on_step(values, column), values)
    if column.date_format:
        return from_days(values, column.date_format)
    whole = column.step >= 1 and not np.nan_to_num(values % 1).any()
    return pd.Series(values, dtype="Int64" if whole else float)

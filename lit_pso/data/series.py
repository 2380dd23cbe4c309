"""Tables whose rows follow one another in time, so that a test on them is a forecast."""

import dataclasses
import logging
import re

import numpy as np
from torch import Tensor

from lit_pso.data.schema import Column, Schema
from lit_pso.data.splitting import split_rows

_CLOCK = re.compile(r"(?i)t|time|timestamp|date|second|minute|hour|day|week|month|quarter|year")
_FEWEST_TIMES = 20
_IN_ORDER, _REGULAR = 0.9, 0.6  # Shares of the steps from one row, or one date, to the next.

log = logging.getLogger(__name__)


def with_time(schema: Schema, cells: Tensor) -> Schema:
    """The schema of a regression, with its time if the (N, columns) cells are a series.

    Example:
        >>> import torch
        >>> schema = Schema([Column("x"), Column("year")], [Column("y")])
        >>> with_time(schema, torch.arange(60.0).view(30, 2)).time
        'year'
    """
    if not schema.targets or schema.targets[0].categories:
        return schema
    for column, values in zip(schema.inputs, cells.T, strict=True):
        if _is_time(column, values):
            log.info(f"The rows are a series in {column.name!r}, so the latest are the test rows.")
            return dataclasses.replace(schema, time=column.name)
    return schema


def split_series(
    schema: Schema, cells: Tensor, keys: np.ndarray, val: float, test: float, seed: int
) -> dict[str, Tensor]:
    """As `split_rows`, with the `latest` rows as the test rows. Equal times stay together."""
    times = cells[:, [column.name for column in schema.inputs].index(schema.time or "")]
    ranked = times[~times.isnan()].sort().values
    last_earlier = ranked[round((1 - test) * len(ranked)) - 1]
    is_latest = times > last_earlier.minimum(ranked[ranked < ranked[-1]][-1])
    earlier, latest = ((is_latest == side).nonzero().flatten() for side in (False, True))
    shares = split_rows(keys[earlier.numpy()], val / (1 - test), 0, seed)
    shares = {name: earlier[rows] for name, rows in shares.items()}
    return shares | {"test": latest, "latest": latest}


def is_clock(column: Column) -> bool:
    """Whether a column holds dates, or numbers under a name such as `year`."""
    return not column.categories and bool(column.date_format or _CLOCK.fullmatch(column.name))


def _is_time(column: Column, cells: Tensor) -> bool:
    """Whether a clock or dates order the rows, or dates are regular, as birthdays seldom are."""
    if not is_clock(column):
        return False
    if len(times := (cells := cells[~cells.isnan()]).unique()) < _FEWEST_TIMES:
        return False
    signs, steps = cells.diff().sign(), times.diff()
    in_order = max((signs > 0).sum(), (signs < 0).sum()) / signs.abs().sum()
    is_regular = (steps < 1.15 * steps.min()).double().mean() > _REGULAR
    if column.date_format:
        return bool(in_order >= _IN_ORDER or is_regular)
    return bool(in_order == 1 or (is_regular and len(times) == len(cells)))  # Hours come again.

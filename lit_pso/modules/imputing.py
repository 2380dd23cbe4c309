"""One value for each empty cell, from its law."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lit_pso.data import Column


class Imputed(NamedTuple):
    """Rows with their empty cells filled.

    Attributes:
        cells: The (N, columns) values: a number's mean, and a category's likeliest index.
        sureness: A number's standard deviation, and that index's probability.
    """

    cells: Tensor
    sureness: Tensor


def imputed(x: Tensor, laws: Sequence[tuple[Tensor, Tensor]], columns: Sequence[Column]) -> Imputed:
    """Fill cells from each column's (N, M) values and their probabilities. Means go on the grid."""
    cells, sureness = [], []
    for own, (values, chances), column in zip(x.T, laws, columns, strict=True):
        if column.categories:
            sure, best = chances.max(1)
            value = values.gather(1, best[:, None])[:, 0]
        else:
            value = (values * chances).sum(1)
            sure = ((values - value[:, None]).square() * chances).sum(1).sqrt()
            if column.kind == "levels":
                levels = value.new_tensor(column.spikes)
                value = levels[(value[:, None] - levels).abs().argmin(1)]
            elif column.step:
                value = (value / column.step).round() * column.step
        cells.append(value.where(own.isnan(), own))
        sureness.append(sure.to(own).where(own.isnan(), bool(column.categories)))
    return Imputed(torch.stack(cells, 1), torch.stack(sureness, 1))

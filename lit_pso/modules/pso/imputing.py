"""One value for each empty cell, from its distribution."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lit_pso.data.structure import Structure, on_grid


class Imputed(NamedTuple):
    """Rows with their empty cells filled.

    Attributes:
        cells: The (N, columns) values: a number's mean, and a category's likeliest index.
        sureness: A number's standard deviation, and that index's probability.
    """

    cells: Tensor
    sureness: Tensor


def imputed(
    x: Tensor, conditionals: Sequence[tuple[Tensor, Tensor]], structure: Structure
) -> Imputed:
    """Fill cells from each column's (N, M) values and their probabilities. Means go on the grid."""
    cells, sureness, limits = [], [], structure.limits(x)
    for j, ((values, chances), column) in enumerate(
        zip(conditionals, structure.columns, strict=True)
    ):
        if column.categories:
            sure, best = chances.max(1)
            value = values.gather(1, best[:, None])[:, 0]
        else:
            values = values.clamp(*limits[:, :, j, None])
            value = (values * chances).sum(1)
            sure = ((values - value[:, None]).square() * chances).sum(1).sqrt()
        cells.append(value)
        sureness.append(sure.to(x).where(x[:, j].isnan(), bool(column.categories)))
    filled = x.new_tensor(on_grid(torch.stack(cells, 1).numpy(force=True), structure.columns))
    return Imputed(filled.where(x.isnan(), x), torch.stack(sureness, 1))

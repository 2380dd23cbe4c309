"""When a model takes a table cell by cell, and what it then needs of the schema."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.special import ndtr, ndtri

from lit_pso.data import Column, Schema
from lit_pso.data.structure import Structure
from lit_pso.pso.down.cells import Axis, CellScores


def is_mixed(schema: Schema, smooth_parts: bool = False) -> bool:
    """Whether the modelled columns need masses. A user's own smooth parts can take coarse ones."""
    return any(c.categories or c.gaps or (c.coarse and not smooth_parts) for c in schema.modelled)


def axes_of(schema: Schema) -> list[Axis]:
    """What a density of cells may assume of each column."""
    waits = {j: rank for rank, j in enumerate(Structure(schema).caused_gaps, 1)}
    return [_axis(column)._replace(wait=waits.get(j, 0)) for j, column in enumerate(schema.inputs)]


def _axis(column: Column) -> Axis:
    axis = Axis(column.spikes, gaps=column.gaps)
    if column.categories:
        return axis._replace(atoms=range(len(column.categories)), closed=True, ordered=False)
    low, high = column.bounds or (None, None)
    bounds = -math.inf if low is None else low, math.inf if high is None else high
    if column.kind == "levels":
        return axis._replace(closed=True, bounds=bounds)
    whole = column.kind == "count" or (column.kind == "date" and column.step == 1)
    return axis._replace(step=column.step, whole=whole, bounds=bounds)


def surface_options(make: Callable[[int], nn.Module]) -> dict[str, Any]:
    """A table's features are already bent, so its surface gets no periodic ones."""
    return {"frequencies": ()} if "frequencies" in inspect.signature(make).parameters else {}


class KeptCells(nn.Module):
    """In place of a scaling, for a density that takes cells as they are."""

    def forward(self, x: Tensor) -> Tensor:
        return x.double()

    inverse = forward

    def log_det(self, x: Tensor) -> float:
        """Nothing is stretched."""
        return 0.0


class NormalScores(CellScores):
    """Cells as standard normal numbers, each drawn from the stretch that its value owns."""

    def forward(self, x: Tensor) -> Tensor:
        cells = self.encode(self.relative(x))
        low, high = (ndtr(cells.score + side * cells.width / 2) for side in (-1, 1))
        level = torch.rand_like(low)
        return ndtri(low.lerp(high, level).where(cells.known, level).clamp(1e-7, 1 - 1e-7))

    def inverse(self, z: Tensor) -> Tensor:
        """The valid cells that own these scores."""
        values = self.values(z)
        return self.absolute(values, torch.full_like(values, math.nan)).clamp(*self.extent[0])

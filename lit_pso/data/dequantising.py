"""Noise for columns whose values would make a density infinite."""

import dataclasses
import logging

import torch
from torch import Tensor

from lit_pso.core.wild import wild_cells
from lit_pso.data.batch import Batch
from lit_pso.data.scaling import Standardiser, linear_residuals, typical_rows
from lit_pso.data.schema import Schema
from lit_pso.data.squeezing import Squeeze

_TIED = 0.8  # A column is rounded if it has fewer distinct values than this share of its rows.
_NEGLIGIBLE = 1e-3  # A share of a column's spread that is too fine for a model to see.
_FLOOR = 1e-2  # The share of a column's spread that blurs a spike or an exact relation.
_FIT_ROWS = 200_000

log = logging.getLogger(__name__)


def resolutions(x: Tensor) -> list[tuple[float, str]]:
    """For each column of (N, d) rows, the width of noise that it needs and why; (0, "") if none.

    Example:
        >>> resolutions(torch.tensor([[0.0], [0.5], [1.0], [0.5]]).repeat(5, 1))
        [(0.5, 'rounded')]
    """
    x = x[:: len(x) // _FIT_ROWS + 1].double()
    found = [_resolution(*pair) for pair in zip(x.T, wild_cells(x).T, strict=True)]
    (squeeze := Squeeze()).fit(x)
    x = typical_rows(squeeze(x))
    scaling = Standardiser(x.shape[1])
    scaling.fit(x)
    residuals = linear_residuals(scaling(x)).diagonal().reciprocal()
    for index, (width, _) in enumerate(found):
        floor = _FLOOR * float(scaling.std[index])
        if residuals[index] < _NEGLIGIBLE and width < floor and x[:, index].std() > 0:
            found[index] = floor, "a linear function of the columns before it"
    return found


def with_resolutions(schema: Schema, train: Tensor) -> Schema:
    """The schema with the noise that its modelled columns need, which is also logged."""
    found = resolutions(train)[schema.conditions.features :]
    modelled = list(zip(schema.inputs[schema.given :], found, strict=True))
    if notes := [f"{c.name!r} by {width:.3g} ({why})" for c, (width, why) in modelled if width]:
        more = f" and {len(notes) - 20} more" if notes[20:] else ""
        log.info(f"Adding uniform noise to keep the density finite: {', '.join(notes[:20])}{more}.")
    noisy = [dataclasses.replace(column, resolution=width) for column, (width, _) in modelled]
    return dataclasses.replace(schema, inputs=[*schema.conditions.inputs, *noisy])


def dequantise(rows: Batch, schema: Schema, generator: torch.Generator) -> Batch:
    """Spread each value uniformly over the cell of its column's resolution, centred on it."""
    widths = [column.resolution for column in schema.inputs for _ in column.categories or [""]]
    if not any(widths):
        return rows
    x = rows.x
    noise = torch.rand(x.shape, generator=generator, dtype=x.dtype, device=generator.device)
    noise = noise.new_tensor(widths) * (noise - 0.5)
    return dataclasses.replace(rows, x=x + noise.to(x.device, non_blocking=x.is_cuda))


def _resolution(column: Tensor, wild: Tensor) -> tuple[float, str]:
    values, counts = column.unique(return_counts=True)
    if len(values) == 1:
        return _NEGLIGIBLE * (abs(float(values)) or 1.0), "constant"
    distance = ((tame := column[~wild]) - tame.median()).abs()
    spread = float(torch.minimum(distance.mean(), 3 * distance[distance > 0].median()))
    step = _rounding_step(tame)
    if step < _FLOOR * spread and counts.max() >= max(5, 0.02 * len(column)):
        return _FLOOR * spread, f"often exactly {values[counts.argmax()]:g}"
    return (step, "rounded") if step > _NEGLIGIBLE * spread else (0.0, "")


def _rounding_step(column: Tensor) -> float:
    values, counts = column.unique(return_counts=True)
    if len(values) >= _TIED * len(column):
        return 0.0
    # Rare values off the grid, such as a mean filled in for a gap, must not shrink the step.
    ranked = counts.sort(descending=True).values
    least = ranked[1:][(ranked.cumsum(0)[1:] >= 0.9 * len(column)).int().argmax()]
    return float(f"{values[counts >= least].diff().median():.3g}")

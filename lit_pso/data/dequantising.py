"""Noise for columns whose values would make a density infinite."""

import dataclasses
import itertools
import logging

import torch
from torch import Tensor

from lit_pso.core.outlying import outlying_cells
from lit_pso.core.squeezing import Squeeze, inlier_range
from lit_pso.data.batch import Batch
from lit_pso.data.coding import to_features
from lit_pso.data.scaling import Standardiser, linear_residuals, typical_rows
from lit_pso.data.schema import Schema

_TIED = 0.8  # A column is rounded if it has fewer distinct values than this share of its rows.
_NEGLIGIBLE = 1e-3  # A share of a column's spread that is too fine for a model to see.
_FLOOR = 1e-2  # The share of a column's spread that blurs a spike or an exact relation.
_FIT_ROWS = 200_000

log = logging.getLogger(__name__)


def resolutions(x: Tensor) -> list[float]:
    """For each column of (N, d) rows, the width of noise that it needs; 0 if none.

    Example:
        >>> resolutions(torch.tensor([[0.0], [0.5], [1.0], [0.5]]).repeat(5, 1))
        [0.5]
    """
    x = x[:: len(x) // _FIT_ROWS + 1].double()
    far = outlying_cells(x, inlier_range(x))
    found = [_resolution(*pair) for pair in zip(x.T, far.T, strict=True)]
    (squeeze := Squeeze()).fit(x)
    x = typical_rows(squeeze(x))
    scaling = Standardiser(x.shape[1])
    scaling.fit(x)
    residuals = linear_residuals(scaling(x)).diagonal().reciprocal()
    for index, width in enumerate(found):
        floor = _FLOOR * float(scaling.std[index])
        if residuals[index] < _NEGLIGIBLE and width < floor and x[:, index].std() > 0:
            found[index] = floor
    return found


def with_resolutions(schema: Schema, cells: Tensor) -> Schema:
    """The schema with the noise that its modelled columns need, given the training cells."""
    found = resolutions(to_features(cells[:: len(cells) // _FIT_ROWS + 1], schema.inputs))
    widths = (len(column.feature_names) for column in schema.inputs)
    inputs = [
        column
        if index < schema.given or column.categories
        else dataclasses.replace(column, resolution=found[start])
        for index, (column, start) in enumerate(
            zip(schema.inputs, itertools.accumulate(widths, initial=0), strict=False)
        )
    ]
    return dataclasses.replace(schema, inputs=inputs)


def log_noise(schema: Schema) -> None:
    """Say which columns get noise."""
    notes = [f"{c.name!r} by {c.resolution:.3g}" for c in schema.inputs if c.resolution]
    if notes and schema.coding != "cells":
        more = f" and {len(notes) - 20} more" if notes[20:] else ""
        log.info(
            "Adding uniform noise to columns that are rounded, tied or a linear function of "
            f"others, to keep the density finite: {', '.join(notes[:20])}{more}."
        )


def dequantise(rows: Batch, schema: Schema, generator: torch.Generator) -> Batch:
    """Spread each value uniformly over the cell of its column's resolution, centred on it."""
    widths = [column.resolution for column in schema.inputs for _ in schema.names_of(column)]
    if schema.coding == "cells" or not any(widths):
        return rows
    x = rows.x
    noise = torch.rand(x.shape, generator=generator, dtype=x.dtype, device=generator.device)
    noise = noise.new_tensor(widths) * (noise - 0.5)
    return dataclasses.replace(
        rows, x=_mirrored(x + noise.to(x.device, non_blocking=x.is_cuda), schema)
    )


def _mirrored(x: Tensor, schema: Schema) -> Tensor:
    """Turn noise back where it has crossed a declared bound. This works in place."""
    places = (column for column in schema.inputs for _ in schema.names_of(column))
    for index, column in enumerate(places):
        if column.resolution and column.bounds:
            for sign, bound in zip((1, -1), column.bounds, strict=True):
                if bound is not None:
                    x[:, index] = bound + sign * (x[:, index] - bound).abs()
    return x


def _resolution(column: Tensor, far: Tensor) -> float:
    values, counts = column.unique(return_counts=True)
    if len(values) == 1:
        return _NEGLIGIBLE * (abs(float(values)) or 1.0)
    distance = ((inliers := column[~far]) - inliers.median()).abs()
    spread = float(torch.minimum(distance.mean(), 3 * distance[distance > 0].median()))
    step = _rounding_step(inliers)
    if step < _FLOOR * spread and counts.max() >= max(5, 0.02 * len(column)):
        return _FLOOR * spread
    return step if step > _NEGLIGIBLE * spread else 0.0


def _rounding_step(column: Tensor) -> float:
    values, counts = column.unique(return_counts=True)
    if len(values) >= _TIED * len(column):
        return 0.0
    # Rare values off the grid, such as a mean filled in for a gap, must not shrink the step.
    ranked = counts.sort(descending=True).values
    least = ranked[1:][(ranked.cumsum(0)[1:] >= 0.9 * len(column)).int().argmax()]
    return float(f"{values[counts >= least].diff().median():.3g}")

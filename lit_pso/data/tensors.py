"""Datamodules over tensors or arrays that are already in memory."""

import dataclasses
import functools
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lit_pso.core.errors import UserError
from lit_pso.core.seeding import generator
from lit_pso.core.tensors import as_tensor
from lit_pso.data.batch import Batch
from lit_pso.data.coding import coded, to_cells, to_features
from lit_pso.data.collating import as_matrix
from lit_pso.data.datamodule import InMemoryDataModule, Split
from lit_pso.data.dequantising import dequantise, with_resolutions
from lit_pso.data.describing import Bounds, with_bounds
from lit_pso.data.frames import by_name, column_names, frame_cells
from lit_pso.data.inspection import (
    Wild,
    checked_weights,
    name_row_counters,
    require_bounds,
    rows_to_learn_from,
)
from lit_pso.data.kinds import with_kinds
from lit_pso.data.schema import Column, Schema
from lit_pso.data.series import split_series, with_time
from lit_pso.data.splitting import (
    as_groups,
    group_keys,
    record_keys,
    row_hashes,
    split_rows,
    without,
)
from lit_pso.data.structure import with_structure
from lit_pso.data.subjects import subject_keys, without_identifiers
from lit_pso.data.two_samples import TwoSamples
from lit_pso.data.weighting import normalised, resampled
from lit_pso.io.tables.dates import from_days
from lit_pso.io.tables.labels import category_indices


class TensorData(InMemoryDataModule):
    """Rows in memory, split like a table. A dataframe may hold text and dates.

    Args:
        x: The (N, d) inputs or samples.
        y: Targets: floats of shape (N,) or (N, targets), or (N,) integer class indices.
        val_fraction: The share of rows kept for validation.
        test_fraction: The share of rows kept for testing.
        given: The (N, c) conditions, for a conditional density or a mutual information.
        dequantise: Add noise to rounded, constant and collinear columns, as a density needs.
        wild: Whether training and validation drop or keep rows with a code such as -999.
        missing: Whether NaN in `x` or `given` is an error, or an empty cell.
        weight: The (N,) weights of the rows.
        bounds: For some columns, by name, the [low, high] that no value may pass.
        group: The (N,) labels of the rows' subjects, who each stay on one side of every split.
            By default, a dataframe's identifier that repeats.

    Example:
        >>> len(TensorData(torch.randn(100, 3)).split("val"))
        10
    """

    def __init__(
        self,
        x: Tensor | ArrayLike,
        y: Tensor | ArrayLike | None = None,
        val_fraction: float = 0.1,
        test_fraction: float = 0.1,
        given: Tensor | ArrayLike | None = None,
        dequantise: bool = False,
        wild: Wild = "drop",
        missing: Literal["error", "keep"] = "error",
        weight: Tensor | ArrayLike | None = None,
        bounds: Bounds | None = None,
        group: Tensor | ArrayLike | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.fractions, self.dequantise, self.wild = (val_fraction, test_fraction), dequantise, wild
        x, found = without_identifiers(x, choose=group is None)
        cells, inputs = frame_cells(x, "x")
        self._subjects = _subjects("group", found if group is None else group, len(cells))
        self._own, conditions, targets = Batch(_finite("x", cells, missing)), list[Column](), []
        if given is not None:
            known, conditions = frame_cells(given, "given")
            self._own.x = torch.cat([self._beside_x("given", known, missing), self._own.x], 1)
        if weight is not None:
            self._own.weight = _weights("weight", weight, len(cells))
        if y is not None and (values := self._beside_x("y", y)).is_floating_point():
            self._own.y = as_matrix(values)
            targets = [Column(f"y{i}") for i in range(self._own.y.shape[1])]
        elif y is not None:
            self._own.y = values.long().squeeze(-1) if values.ndim == 2 else values.long()
            targets = [Column("y", [str(i) for i in range(int(values.max()) + 1)])]
        if {c.name for c in conditions} & {c.name for c in inputs}:
            conditions = [
                dataclasses.replace(c, name=f"given{i}") for i, c in enumerate(conditions)
            ]
        columns = with_bounds(conditions + inputs, bounds or {})
        self._described = with_kinds(Schema(columns, targets, given=len(conditions)), self._own.x)
        if 0 < test_fraction < 1 and self._subjects is None:
            self._described = with_time(self._described, self._own.x)
        require_bounds(self._own, self._described, "The data")

    def spec(self) -> None:
        """Checkpoints do not hold the rows."""

    def make_schema(self) -> Schema:
        train, val = (self._own.x[self._shares[name]] for name in ("train", "val"))
        schema = with_structure(self._described, torch.cat([train, val]))
        return with_resolutions(schema, train) if self.dequantise else schema

    def make_split(self, name: Split) -> Batch:
        if not len(rows := normalised(self._rows[self._shares[name]])):
            raise UserError(f"There are no {name} rows. Give more rows, or a larger fraction.")
        return dequantise(rows, self.schema, generator(self.seed, "dequantise", name))

    def noiseless(self, name: Split) -> Batch:
        return resampled(normalised(self._rows[self._shares[name]]))

    def latest_rows(self) -> Batch | None:
        rows = self._shares.get("latest")
        return None if rows is None else normalised(self._rows[rows])

    def training_batch(self, rows: Tensor, noise: torch.Generator) -> Batch:
        if not self.dequantise:
            return super().training_batch(rows, noise)
        chosen = self.resident(self._rows)[self._shares["train"][rows]]
        return dequantise(chosen, self.schema, noise)

    def forget_splits(self) -> None:
        super().forget_splits()
        vars(self).pop("_rows", None)

    @functools.cached_property
    def _rows(self) -> Batch:
        """The rows, as the model knows their columns."""
        own = dataclasses.replace(self._own, group=as_groups(self._keys))
        cells = _as_known(own.x, self._described.inputs, self.schema.inputs)
        fits = cells.shape[1] == len(self.schema.inputs)
        return coded(dataclasses.replace(own, x=cells), self.schema) if fits else own

    @functools.cached_property
    def _keys(self) -> np.ndarray:
        """Numbers that are equal for the rows that must stay together."""
        rows = coded(self._own, self._described)
        return group_keys(record_keys(rows, row_hashes(rows)), self._subjects)

    @property
    def _shares(self) -> dict[str, Tensor]:
        if self._described.time and (self._schema or self._described).time:
            return self._series_shares
        return self._legacy_shares if self.legacy_split else self._fair_shares

    @functools.cached_property
    def _legacy_shares(self) -> dict[str, Tensor]:
        return split_rows(row_hashes(self._own), *self.fractions, self.seed)

    @functools.cached_property
    def _fair_shares(self) -> dict[str, Tensor]:
        has_subjects = self._subjects is not None
        return self._usable(split_rows(self._keys, *self.fractions, self.seed, has_subjects))

    @functools.cached_property
    def _series_shares(self) -> dict[str, Tensor]:
        rows = self._described, self._own.x, self._keys
        return self._usable(split_series(*rows, *self.fractions, self.seed))

    def _usable(self, shares: dict[str, Tensor]) -> dict[str, Tensor]:
        rows = coded(self._own, self._described)
        name_row_counters(rows.x, self._described, "the data")
        usable = rows_to_learn_from(rows, self._described, "the data", self.wild)
        return without(shares, usable if rows.weight is None else usable & (rows.weight > 0))

    def _beside_x(self, name: str, values: Tensor | ArrayLike, missing: str = "error") -> Tensor:
        tensor = _finite(name, values, missing)
        if len(tensor) != len(self._own):
            raise UserError(f"x has {len(self._own)} rows, but {name} has {len(tensor)}.")
        return tensor


class TwoTensors(TwoSamples):
    """Two samples in memory, for a ratio: (N, d) rows, or (N, channels, height, width) images.

    Args:
        numerator: The up samples.
        denominator: The down samples.
        val_fraction: The share of each kept for validation.
        test_fraction: The share of each kept for testing.
        wild: Whether training and validation drop or keep rows with a code such as -999.
        numerator_weight: The (N,) weights of the numerator's rows.
        denominator_weight: The denominator's.
        numerator_group: The (N,) labels of the subjects of the numerator's rows.
        denominator_group: The denominator's. A label that is in both is one subject.

    Example:
        >>> TwoTensors(torch.randn(100, 3), torch.randn(50, 3)).split("val").y.bincount()
        tensor([ 5, 10])
    """

    def __init__(
        self,
        numerator: Tensor | ArrayLike,
        denominator: Tensor | ArrayLike,
        val_fraction: float = 0.1,
        test_fraction: float = 0.1,
        wild: Wild = "drop",
        numerator_weight: Tensor | ArrayLike | None = None,
        denominator_weight: Tensor | ArrayLike | None = None,
        numerator_group: Tensor | ArrayLike | None = None,
        denominator_group: Tensor | ArrayLike | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.fractions, self.wild = (val_fraction, test_fraction), wild
        self._columns = [Column(name) for name in column_names(numerator) or []]
        if len(self._columns) == len(column_names(denominator) or []) > 1:
            denominator = by_name(denominator, Schema(self._columns))
        sides = _finite("numerator", numerator), _finite("denominator", denominator)
        up, down = (side if side.ndim == 4 else as_matrix(side) for side in sides)
        if up.shape[1:] != down.shape[1:]:
            shapes = f"{tuple(up.shape)} and {tuple(down.shape)}"
            raise UserError(f"The numerator's and the denominator's columns differ: {shapes}.")
        self._sides = up, down
        self.sample_subjects = [
            _subjects("numerator_group", numerator_group, len(up)),
            _subjects("denominator_group", denominator_group, len(down)),
        ]
        self.sample_weights = [
            None if weight is None else _weights(f"{name}_weight", weight, len(rows))
            for name, weight, rows in (
                ("numerator", numerator_weight, up),
                ("denominator", denominator_weight, down),
            )
        ]

    def spec(self) -> None:
        """Checkpoints do not hold the rows."""

    def read(self) -> tuple[Tensor, Tensor]:
        up, down = (_as_known(x, self._columns, self.schema.inputs) for x in self._sides)
        if up.ndim == 2 and up.shape[1] == len(columns := self.schema.inputs):
            return to_features(up, columns), to_features(down, columns)
        return up, down

    def make_schema(self) -> Schema:
        shape = list(self._sides[0].shape[1:])
        if len(shape) == 3:
            return Schema([], image_shape=shape)
        return Schema(self._columns) if self._columns else Schema.numbered(*shape)


def _as_known(x: Tensor, own: list[Column], wanted: list[Column]) -> Tensor:
    """Cells in the order of a fitted model's columns, and with its indices for their labels."""
    names, order = [c.name for c in own], [c.name for c in wanted]
    if x.ndim != 2 or own is wanted:
        return x
    if len(wanted) < x.shape[1] == len(Schema(wanted).feature_names):  # The caller's own one-hot.
        return to_cells(x, wanted)
    if sorted(names) != sorted(order):
        return x
    x = x[:, places := [names.index(name) for name in order]]
    for cells, place, column in zip(x.T, places, wanted, strict=True):
        if column.categories and (labels := own[place].categories):
            indices = torch.tensor(category_indices(pd.Series(labels), column.categories))
            cells.copy_(indices[cells.nan_to_num().long()] + 0 * cells)
        elif column.categories and (form := own[place].date_format):
            dates = from_days(cells.numpy(), form)
            cells.copy_(torch.tensor(category_indices(dates, column.categories)))
    return x


def _finite(name: str, values: Tensor | ArrayLike, missing: str = "error") -> Tensor:
    tensor = as_tensor(values).detach().to("cpu", copy=True)
    if (bad := tensor.isinf() if missing == "keep" else ~tensor.isfinite()).any():
        raise UserError(f"{name} has NaN or infinity at index {bad.nonzero()[0].tolist()}.")
    return tensor


def _subjects(name: str, labels: Tensor | ArrayLike | None, rows: int) -> np.ndarray | None:
    if labels is None:
        return None
    values = labels.numpy(force=True) if isinstance(labels, Tensor) else np.asarray(labels)
    if values.shape != (rows,):
        raise UserError(f"{name} has shape {values.shape}, and there are {rows} rows.")
    return subject_keys(values)


def _weights(name: str, values: Tensor | ArrayLike, rows: int) -> Tensor:
    if (weights := as_tensor(values).detach().cpu()).shape != (rows,):
        raise UserError(f"{name} has shape {tuple(weights.shape)}, and there are {rows} rows.")
    return checked_weights(weights, name)

"""Datamodules over tensors or arrays that are already in memory."""

import functools
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lit_pso.core.errors import UserError
from lit_pso.core.seeding import generator
from lit_pso.core.tensors import as_tensor
from lit_pso.data.batch import Batch
from lit_pso.data.datamodule import InMemoryDataModule, Split
from lit_pso.data.dequantising import dequantise, with_resolutions
from lit_pso.data.frames import by_name, column_names
from lit_pso.data.inspection import Wild, name_row_counters, rows_to_learn_from
from lit_pso.data.schema import Column, Schema
from lit_pso.data.splitting import record_keys, row_hashes, split_rows, without
from lit_pso.data.two_samples import TwoSamples


class TensorData(InMemoryDataModule):
    """Rows in memory, split like a table. Dataframes give `x` and `given` their names.

    Args:
        x: The (N, d) inputs or samples.
        y: Targets: floats of shape (N,) or (N, targets), or (N,) integer class indices.
        val_fraction: The share of rows kept for validation.
        test_fraction: The share of rows kept for testing.
        given: The (N, c) conditions, for a conditional density or a mutual information.
        dequantise: Add noise to rounded, constant and collinear columns, as a density needs.
        wild: Whether training and validation drop or keep rows with a rare wild cell.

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
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.fractions, self.dequantise, self.wild = (val_fraction, test_fraction), dequantise, wild
        self._own = Batch(_matrix(_finite("x", x)))
        inputs, conditions, targets = _columns(x, "x", self._own.x), [], []
        if given is not None:
            known = _matrix(self._beside_x("given", given))
            conditions, self._own.x = (
                _columns(given, "given", known),
                torch.cat([known, self._own.x], 1),
            )
        if y is not None and (values := self._beside_x("y", y)).is_floating_point():
            self._own.y = _matrix(values)
            targets = [Column(f"y{i}") for i in range(self._own.y.shape[1])]
        elif y is not None:
            self._own.y = values.long().squeeze(-1) if values.ndim == 2 else values.long()
            targets = [Column("y", [str(i) for i in range(int(values.max()) + 1)])]
        if {c.name for c in conditions} & {c.name for c in inputs}:
            conditions = [Column(f"given{i}") for i in range(len(conditions))]
        self._described = Schema(conditions + inputs, targets, given=len(conditions))

    def spec(self) -> None:
        """Checkpoints do not hold the rows."""

    def make_schema(self) -> Schema:
        if not self.dequantise:
            return self._described
        return with_resolutions(self._described, self._own.x[self._shares["train"]])

    def make_split(self, name: Split) -> Batch:
        if not len(self._shares[name]):
            raise UserError(f"There are no {name} rows. Give more rows, or a larger fraction.")
        noise = generator(self.seed, "dequantise", name)
        return dequantise(self._rows[self._shares[name]], self.schema, noise)

    def training_batch(self, rows: Tensor, noise: torch.Generator) -> Batch:
        if not self.dequantise:
            return super().training_batch(rows, noise)
        chosen = self.resident(self._rows)[self._shares["train"][rows]]
        return dequantise(chosen, self.schema, noise)

    def forget_splits(self) -> None:
        super().forget_splits()
        for name in ("_rows", "_shares"):
            vars(self).pop(name, None)

    @functools.cached_property
    def _rows(self) -> Batch:
        """The rows, with their columns in the order that a fitted model knows them in."""
        wanted = (self._schema or self._described).inputs
        return Batch(_reordered(self._own.x, self._described.inputs, wanted), self._own.y)

    @functools.cached_property
    def _shares(self) -> dict[str, Tensor]:
        keys = row_hashes(self._own)
        if self.legacy_split:
            return split_rows(keys, *self.fractions, self.seed)
        shares = split_rows(record_keys(self._own, keys), *self.fractions, self.seed)
        name_row_counters(self._own.x, self._described, "the data")
        return without(
            shares, rows_to_learn_from(self._own, self._described, "the data", self.wild)
        )

    def _beside_x(self, name: str, values: Tensor | ArrayLike) -> Tensor:
        tensor = _finite(name, values)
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
        wild: Whether training and validation drop or keep rows with a rare wild cell.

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
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.fractions, self.wild = (val_fraction, test_fraction), wild
        self._columns = [Column(name) for name in column_names(numerator) or []]
        if len(self._columns) == len(column_names(denominator) or []) > 1:
            denominator = by_name(denominator, self._columns)
        sides = _finite("numerator", numerator), _finite("denominator", denominator)
        up, down = (side if side.ndim == 4 else _matrix(side) for side in sides)
        if up.shape[1:] != down.shape[1:]:
            shapes = f"{tuple(up.shape)} and {tuple(down.shape)}"
            raise UserError(f"The numerator's and the denominator's columns differ: {shapes}.")
        self._sides = up, down

    def spec(self) -> None:
        """Checkpoints do not hold the rows."""

    def read(self) -> tuple[Tensor, Tensor]:
        up, down = (_reordered(x, self._columns, self.schema.inputs) for x in self._sides)
        return up, down

    def make_schema(self) -> Schema:
        shape = list(self._sides[0].shape[1:])
        if len(shape) == 3:
            return Schema([], image_shape=shape)
        return Schema(self._columns) if self._columns else Schema.numbered(*shape)


def _columns(values: Tensor | ArrayLike, stem: str, matrix: Tensor) -> list[Column]:
    names = column_names(values) or [f"{stem}{i}" for i in range(matrix.shape[1])]
    return list(map(Column, names))


def _reordered(x: Tensor, own: list[Column], wanted: list[Column]) -> Tensor:
    names, order = [c.name for c in own], [c.name for c in wanted]
    moved = names != order and sorted(names) == sorted(order)
    return x[:, [names.index(name) for name in order]] if moved else x


def _matrix(values: Tensor) -> Tensor:
    return values.double().reshape(len(values), -1)


def _finite(name: str, values: Tensor | ArrayLike) -> Tensor:
    tensor = as_tensor(values).detach().to("cpu", copy=True)
    if not (finite := tensor.isfinite()).all():
        raise UserError(f"{name} has NaN or infinity at index {(~finite).nonzero()[0].tolist()}.")
    return tensor

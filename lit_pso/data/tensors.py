"""Datamodules over tensors or arrays that are already in memory."""

from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lit_pso.data.batch import Batch
from lit_pso.data.datamodule import InMemoryDataModule, Split
from lit_pso.data.dequantising import dequantise, with_resolutions
from lit_pso.data.schema import Column, Schema
from lit_pso.data.splitting import row_hashes, split_rows
from lit_pso.data.two_samples import TwoSamples
from lit_pso.errors import UserError
from lit_pso.seeding import generator
from lit_pso.tensors import as_tensor


class TensorData(InMemoryDataModule):
    """Rows in memory, split like a table.

    Args:
        x: The (N, d) inputs or samples.
        y: Targets: floats of shape (N,) or (N, targets), or (N,) integer class indices.
        val_fraction: The share of rows kept for validation.
        test_fraction: The share of rows kept for testing.
        given: The (N, c) conditions, for a conditional density or a mutual information.
        dequantise: Add noise to rounded, constant and collinear columns, as a density needs.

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
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._rows = Batch(_matrix(_finite("x", x)))
        self._given, self.dequantise = 0, dequantise
        if given is not None:
            given = _matrix(self._beside_x("given", given))
            self._given, self._rows.x = given.shape[1], torch.cat([given, self._rows.x], 1)
        if y is not None:
            y = self._beside_x("y", y)
            self._rows.y = _matrix(y) if y.is_floating_point() else y.long()
        self._shares = split_rows(row_hashes(self._rows), val_fraction, test_fraction, self.seed)

    def spec(self) -> None:
        """Checkpoints do not hold the rows."""

    def make_schema(self) -> Schema:
        x, y = self._rows.x, self._rows.y
        given = [Column(f"given{i}") for i in range(self._given)]
        targets = []
        if y is not None and y.is_floating_point():
            targets = [Column(f"y{i}") for i in range(y.shape[1])]
        elif y is not None:
            targets = [Column("y", [str(i) for i in range(int(y.max()) + 1)])]
        inputs = given + Schema.numbered(x.shape[1] - len(given)).inputs
        schema = Schema(inputs, targets, given=len(given))
        return with_resolutions(schema, x[self._shares["train"]]) if self.dequantise else schema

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

    def _beside_x(self, name: str, values: Tensor | ArrayLike) -> Tensor:
        tensor = _finite(name, values)
        if len(tensor) != len(self._rows):
            raise UserError(f"x has {len(self._rows)} rows, but {name} has {len(tensor)}.")
        return tensor


class TwoTensors(TwoSamples):
    """Two samples in memory, for a ratio: (N, d) rows, or (N, channels, height, width) images.

    Args:
        numerator: The up samples.
        denominator: The down samples.
        val_fraction: The share of each kept for validation.
        test_fraction: The share of each kept for testing.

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
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.fractions = val_fraction, test_fraction
        sides = _finite("numerator", numerator), _finite("denominator", denominator)
        up, down = (side if side.ndim == 4 else _matrix(side) for side in sides)
        if up.shape[1:] != down.shape[1:]:
            shapes = f"{tuple(up.shape)} and {tuple(down.shape)}"
            raise UserError(f"The numerator's and the denominator's columns differ: {shapes}.")
        self._sides = up, down

    def spec(self) -> None:
        """Checkpoints do not hold the rows."""

    def read(self) -> tuple[Tensor, Tensor]:
        return self._sides

    def make_schema(self) -> Schema:
        shape = list(self._sides[0].shape[1:])
        return Schema([], image_shape=shape) if len(shape) == 3 else Schema.numbered(*shape)


def _matrix(values: Tensor) -> Tensor:
    return values.double().reshape(len(values), -1)


def _finite(name: str, values: Tensor | ArrayLike) -> Tensor:
    tensor = as_tensor(values).detach().to("cpu", copy=True)
    if not (finite := tensor.isfinite()).all():
        raise UserError(f"{name} has NaN or infinity at index {(~finite).nonzero()[0].tolist()}.")
    return tensor

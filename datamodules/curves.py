"""Toy regressions on one input, small enough to draw."""

from typing import Any

import torch
from torch import Tensor

from lit_pso.core.errors import require_positive
from lit_pso.core.seeding import generator
from lit_pso.data import Batch, Column, InMemoryDataModule, Schema
from lit_pso.data.datamodule import Split

_HELD_OUT_ROWS = 500


class _Curve(InMemoryDataModule):
    def __init__(self, rows: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive(rows=rows)
        self.rows = rows

    def make_schema(self) -> Schema:
        return Schema([Column("x")], [Column("y")])


class Wave(_Curve):
    """y = sin(x) + sin(3 x) / 2 plus noise of standard deviation 0.2, for x uniform on (0, 8).

    Args:
        rows: The number of rows in each split.

    Example:
        >>> Wave(rows=100).split("train").y.shape
        torch.Size([100, 1])
    """

    def __init__(self, rows: int = 300, **kwargs: Any) -> None:
        super().__init__(rows, **kwargs)

    def make_split(self, name: Split) -> Batch:
        noise = generator(self.seed, name)
        x = torch.empty(self.rows, 1, dtype=torch.float64).uniform_(0, 8, generator=noise)
        return Batch(x, torch.normal(x.sin() + (3 * x).sin() / 2, 0.2, generator=noise))


class Periodic(_Curve):
    """y = 2 sin(4 x) plus noise of standard deviation 0.2 (Sun et al., 2019).

    Training and validation rows lie in [-2, -0.5] and [0.5, 2]. Test rows cover [-5, 5].

    Args:
        rows: The number of training rows.

    Example:
        >>> bool(Periodic().split("train").x.abs().max() < 2 < Periodic().split("test").x.max())
        True
    """

    def __init__(self, rows: int = 20, **kwargs: Any) -> None:
        super().__init__(rows, **kwargs)

    @staticmethod
    def function(x: Tensor) -> Tensor:
        """The target without its noise."""
        return 2 * (4 * x).sin()

    def make_split(self, name: Split) -> Batch:
        noise, count = generator(self.seed, name), self.rows if name == "train" else _HELD_OUT_ROWS
        low, high = (0, 5) if name == "test" else (0.5, 2)
        x = torch.empty(count, 1, dtype=torch.float64).uniform_(low, high, generator=noise)
        x[::2] *= -1
        return Batch(x, torch.normal(self.function(x), 0.2, generator=noise))

"""A toy regression on one input, small enough to draw."""

from typing import Any

import torch

from lit_pso.core.errors import require_positive
from lit_pso.core.seeding import generator
from lit_pso.data import Batch, Column, InMemoryDataModule, Schema
from lit_pso.data.datamodule import Split


class Wave(InMemoryDataModule):
    """y = sin(x) + sin(3 x) / 2 plus noise of standard deviation 0.2, for x uniform on (0, 8).

    Args:
        rows: The number of rows in each split.

    Example:
        >>> Wave(rows=100).split("train").y.shape
        torch.Size([100, 1])
    """

    def __init__(self, rows: int = 300, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive(rows=rows)
        self.rows = rows

    def make_schema(self) -> Schema:
        return Schema([Column("x")], [Column("y")])

    def make_split(self, name: Split) -> Batch:
        noise = generator(self.seed, name)
        x = torch.empty(self.rows, 1, dtype=torch.float64).uniform_(0, 8, generator=noise)
        return Batch(x, torch.normal(x.sin() + (3 * x).sin() / 2, 0.2, generator=noise))

"""A datamodule over tensors or arrays that are already in memory."""

from typing import Any

from numpy.typing import ArrayLike
from torch import Tensor

from lit_pso.data.batch import Batch, as_tensor
from lit_pso.data.datamodule import InMemoryDataModule, Split
from lit_pso.data.schema import Column, Schema
from lit_pso.data.splitting import row_hashes, split_rows
from lit_pso.errors import UserError


class TensorData(InMemoryDataModule):
    """Rows in memory, split like a table. They are used as they are, with no dequantising.

    Args:
        x: The (N, d) inputs or samples.
        y: Targets: floats of shape (N,) or (N, targets), or (N,) integer class indices.
        val_fraction: The share of rows kept for validation.
        test_fraction: The share of rows kept for testing.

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
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._rows = Batch(_finite("x", x).double().reshape(len(x), -1))  # type: ignore[arg-type]
        if y is not None:
            y = _finite("y", y)
            if len(y) != len(self._rows):
                raise UserError(f"x has {len(self._rows)} rows, but y has {len(y)}.")
            self._rows.y = y.double().reshape(len(y), -1) if y.is_floating_point() else y.long()
        self._shares = split_rows(row_hashes(self._rows), val_fraction, test_fraction, self.seed)

    def spec(self) -> None:
        """Checkpoints do not hold the rows."""

    def make_schema(self) -> Schema:
        inputs, y = Schema.numbered(self._rows.x.shape[1]).inputs, self._rows.y
        if y is None:
            return Schema(inputs)
        if y.is_floating_point():
            return Schema(inputs, [Column(f"y{i}") for i in range(y.shape[1])])
        return Schema(inputs, [Column("y", [str(i) for i in range(int(y.max()) + 1)])])

    def make_split(self, name: Split) -> Batch:
        if not len(self._shares[name]):
            raise UserError(f"There are no {name} rows. Give more rows, or a larger fraction.")
        return self._rows[self._shares[name]]


def _finite(name: str, values: Any) -> Tensor:
    tensor = as_tensor(values).detach().to("cpu", copy=True)
    if not (finite := tensor.isfinite()).all():
        raise UserError(f"{name} has NaN or infinity at index {(~finite).nonzero()[0].tolist()}.")
    return tensor

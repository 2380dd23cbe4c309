"""The mean of a value for each row."""

import torch
from torch import Tensor
from torchmetrics import Metric


class RowMean(Metric):
    """The mean of (N,) values, summed in float64. Unlike `MeanMetric`, it hides no NaN.

    Example:
        >>> RowMean()(torch.tensor([1.0, 2.0])).item()
        1.5
    """

    full_state_update = False
    total: Tensor
    count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.tensor(0.0, dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, values: Tensor) -> None:
        self.total = self.total + values.double().sum()
        self.count = self.count + values.numel()

    def compute(self) -> Tensor:
        return self.total / self.count

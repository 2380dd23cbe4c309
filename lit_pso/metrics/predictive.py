"""Metrics of predictions that come with their uncertainty."""

from statistics import NormalDist

import torch
from torch import Tensor
from torchmetrics import Metric

from lit_pso.metrics.mean import RowMean


class RMSE(RowMean):
    """The root of the mean squared error, from the errors.

    Example:
        >>> RMSE()(torch.tensor([1.0, -7.0])).item()
        5.0
    """

    higher_is_better = False

    def update(self, errors: Tensor) -> None:
        super().update(errors.double().square())

    def compute(self) -> Tensor:
        return (self.total / self.count).sqrt()


class IntervalCoverage(RowMean):
    """The share of targets inside a Gaussian prediction's central interval.

    Args:
        level: The share that the interval claims to hold.

    Example:
        >>> IntervalCoverage()(torch.tensor([1.9, -2.0]), torch.ones(2)).item()
        0.5
    """

    def __init__(self, level: float = 0.95) -> None:
        super().__init__()
        self.half_width = NormalDist().inv_cdf((1 + level) / 2)

    def update(self, errors: Tensor, std: Tensor) -> None:  # type: ignore[override]
        super().update(errors.abs() <= self.half_width * std)


class CalibrationError(Metric):
    """The mean gap between confidence and accuracy, over rows binned by confidence.

    This is the expected calibration error (Guo et al., 2017). Unlike torchmetrics' it keeps sums
    for each bin, not every row, so its memory is constant.

    Args:
        bins: The number of equal bins between 0 and 1.

    Attributes:
        sums: For each bin: its rows, their summed confidence, and how many were right.

    Example:
        >>> CalibrationError()(torch.tensor([[0.75, 0.25]] * 2), torch.tensor([0, 1])).item()
        0.25
    """

    higher_is_better = False
    full_state_update = False
    sums: Tensor

    def __init__(self, bins: int = 15) -> None:
        super().__init__()
        self.add_state("sums", torch.zeros(bins, 3, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, probs: Tensor, labels: Tensor) -> None:
        confidence, guess = probs.double().max(1)
        bins = (confidence.nan_to_num() * len(self.sums)).long().clamp(max=len(self.sums) - 1)
        rows = torch.stack([torch.ones_like(confidence), confidence, guess == labels], dim=1)
        self.sums = self.sums.index_add(0, bins, rows)

    def compute(self) -> Tensor:
        rows, confidence, right = self.sums.T
        return (confidence - right).abs().sum() / rows.sum()

"""Whether conditional densities are as wide as they should be, from the ranks of true values.

A rank is the share of the model's mass that lies below the true value. If the model is right, ranks
are uniform on [0, 1] (Talts et al., 2018). Ranking by falling density gives the level of the least
highest-density region that holds the true value (Hermans et al., 2022).
"""

import torch
from torch import Tensor
from torchmetrics import Metric

_BINS = 200


def weighted_ranks(values: Tensor, log_weights: Tensor) -> Tensor:
    """The (N, k) ranks of each row's first point among all of its points, with ties split evenly.

    Args:
        values: (N, 1 + M, k) statistics, of the true point and then of M draws.
        log_weights: The (N, 1 + M) points' importance weights.

    Example:
        >>> weighted_ranks(torch.tensor([[[2.0], [1.0], [3.0], [4.0]]]), torch.zeros(1, 4)).item()
        0.375
    """
    below = (values < values[:, :1]).double() + (values == values[:, :1]).double() / 2
    return (log_weights.double().softmax(1)[..., None] * below).sum(1)


class RankGap(Metric):
    """The greatest Kolmogorov-Smirnov distance of any column of (N, columns) ranks from uniform.

    Chance alone gives about 1 / sqrt(N), and seldom twice that.

    Example:
        >>> RankGap(1)(torch.tensor([[0.701], [0.9]])).item()
        0.7
    """

    full_state_update = False
    higher_is_better = False
    counts: Tensor

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.add_state("counts", torch.zeros(_BINS, columns).double(), dist_reduce_fx="sum")

    def update(self, ranks: Tensor) -> None:
        bins = (ranks * _BINS).long().clamp(0, _BINS - 1)
        self.counts = self.counts.scatter_add(0, bins, torch.ones_like(bins).double())

    def compute(self) -> Tensor:
        uniform = torch.arange(1, _BINS + 1).to(self.counts)[:, None] / _BINS
        return (self.counts.cumsum(0) / self.counts.sum(0) - uniform).abs().max()

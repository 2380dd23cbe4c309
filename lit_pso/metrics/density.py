"""Metrics of densities and of importance weights."""

import torch
from torch import Tensor
from torchmetrics import Metric

from lit_pso.metrics.mean import RowMean


class LogLikelihood(RowMean):
    """The mean log-density of held-out rows, in nats.

    Example:
        >>> LogLikelihood()(torch.tensor([-1.0, -2.0])).item()
        -1.5
    """

    higher_is_better = True


class LSQR(RowMean):
    """The mean squared error of log-densities against the true ones.

    Example:
        >>> LSQR()(torch.tensor([-1.0, -2.0]), torch.tensor([-1.0, -4.0])).item()
        2.0
    """

    higher_is_better = False

    def update(self, log_density: Tensor, truth: Tensor) -> None:  # type: ignore[override]
        super().update((log_density - truth).square())


class _Weights(Metric):
    """Running log-sums of importance weights w and of w^2."""

    full_state_update = False
    log_sums: Tensor
    count: Tensor

    def __init__(self) -> None:
        super().__init__()
        nothing = torch.full((2,), -torch.inf, dtype=torch.float64)
        self.add_state("log_sums", nothing, dist_reduce_fx=_log_add)
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, log_weights: Tensor) -> None:
        powers = torch.stack([log_weights, 2 * log_weights]).double()
        self.log_sums = torch.logaddexp(self.log_sums, powers.logsumexp(1))
        self.count = self.count + len(log_weights)


def _log_add(log_sums: Tensor) -> Tensor:
    return log_sums.logsumexp(0)


class LogNormaliser(_Weights):
    """The log of the mean importance weight, log Z, from the weights' logarithms.

    Example:
        >>> LogNormaliser()(torch.full((4,), 800.0)).item()
        800.0
    """

    def compute(self) -> Tensor:
        return self.log_sums[0] - self.count.double().log()


class EffectiveSampleSize(_Weights):
    """Kish's (sum w)^2 / sum w^2 as a share of the samples, from the weights' logarithms.

    Example:
        >>> EffectiveSampleSize()(torch.tensor([0.0, -torch.inf])).item()
        0.5
    """

    higher_is_better = True

    def compute(self) -> Tensor:
        return (2 * self.log_sums[0] - self.log_sums[1]).exp() / self.count

"""f-divergences from the log-ratios of held-out rows, with their standard errors."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad
from torchmetrics import Metric

_Term = Callable[[Tensor], Tensor] | None


def _jensen_shannon(log_ratio: Tensor) -> Tensor:
    return (math.log(2) + logsigmoid(log_ratio)) / 2


def _hellinger(log_ratio: Tensor) -> Tensor:
    return (1 - (log_ratio / 2).cosh().reciprocal()) / 2


def _variation(log_ratio: Tensor) -> Tensor:
    return (log_ratio / 2).tanh().abs() / 2


# Each is a mean over numerator rows plus a mean over denominator rows.
DIVERGENCES: dict[str, tuple[_Term, _Term]] = {
    "kl": (torch.positive, None),
    "reverse_kl": (None, torch.neg),
    "jensen_shannon": (_jensen_shannon, lambda h: _jensen_shannon(-h)),
    "squared_hellinger": (_hellinger, _hellinger),
    "total_variation": (_variation, _variation),
    "chi_squared": (torch.expm1, None),
}
_TERMS = DIVERGENCES | {"logistic_loss": (lambda h: -logsigmoid(h), lambda h: -logsigmoid(-h))}


class Divergence(Metric):
    """An f-divergence of the numerator from the denominator, or its standard error.

    The error is that of sampling the held-out rows and, given replicas, that of the fit: the
    jackknife's, (K - 1) times the variance of the K replicas' estimates. It leaves out any bias.

    Args:
        name: kl, reverse_kl, jensen_shannon, squared_hellinger, total_variation or chi_squared;
            or logistic_loss, which is 2 log 2 for equal densities and ranks estimates.
        standard_error: Give the standard error in place of the estimate.
        replicas: The number K of fits whose mean the log-ratio is, each without a K-th of the rows.

    Example:
        >>> Divergence("kl")(torch.tensor([1.0, 2.0]), torch.tensor([-7.0])).item()
        1.5
    """

    full_state_update = False
    sums: Tensor
    replica_sums: Tensor

    def __init__(self, name: str, standard_error: bool = False, replicas: int = 1) -> None:
        super().__init__()
        self.terms, self.standard_error = _TERMS[name], standard_error
        # For each side, with weights w and terms t: the sums of w, w t, w^2, w^2 t and w^2 t^2.
        self.add_state("sums", torch.zeros(2, 5, dtype=torch.float64), dist_reduce_fx="sum")
        # The sum of w, and of w t under each replica.
        self.add_state("replica_sums", self.sums.new_zeros(2, 1 + replicas), dist_reduce_fx="sum")

    def update(
        self,
        numerator: Tensor,
        denominator: Tensor,
        weights: Sequence[Tensor | None] = (None, None),
    ) -> None:
        """Add the (N,) log-ratios of some rows of each side, or (N, K) those of the replicas."""
        for side, heights in enumerate((numerator.double(), denominator.double())):
            if not (term := self.terms[side]):
                continue
            w = heights.new_ones(len(heights)) if (own := weights[side]) is None else own.double()
            if heights.ndim == 2:
                self.replica_sums[side] += w @ pad(term(heights), (1, 0), value=1.0)
                heights = heights.mean(1)
            t = w * term(heights)
            self.sums[side] += torch.stack([w, t, w * w, w * t, t * t]).sum(1)

    def compute(self) -> Tensor:
        used = [term is not None for term in self.terms]
        mass, total, ww, wt, tt = self.sums[used].T
        mean = total / mass
        if not self.standard_error:
            return mean.sum()
        rows, scatter = mass.square() / ww, (tt - 2 * mean * wt + mean.square() * ww).clamp_min(0)
        sampling = (scatter / mass.square() * rows / (rows - 1).clamp_min(1)).sum()
        each = (self.replica_sums[used, 1:] / self.replica_sums[used, :1].clamp_min(1e-300)).sum(0)
        return (sampling + (len(each) - 1) * each.var(correction=0)).sqrt()

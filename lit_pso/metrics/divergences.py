"""f-divergences from the log-ratios of held-out rows, with their standard errors."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad
from torchmetrics import Metric

_BUCKETS = 4099  # Groups are added up by their remainder, since one may span batches and devices.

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

    The error is that of sampling the held-out rows, or their groups. Given K replicas, it has the
    fit's variance too: the jackknife's, (K - 1) times that of their estimates. A log-ratio with
    noise of variance v lowers a KL by about v / 2, which that error includes as well. It cannot
    include what all replicas miss.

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
    group_sums: Tensor
    noise: Tensor

    def __init__(self, name: str, standard_error: bool = False, replicas: int = 1) -> None:
        super().__init__()
        self.terms, self.standard_error = _TERMS[name], standard_error
        self.is_kl = name in ("kl", "reverse_kl")
        # For each side, with weights w and terms t: the sums of w and w t; and over the rows that
        # have no group, those of w^2, w^2 t and w^2 t^2.
        self.add_state("sums", torch.zeros(2, 5, dtype=torch.float64), dist_reduce_fx="sum")
        # The sum of w, and of w t under each replica.
        self.add_state("replica_sums", self.sums.new_zeros(2, 1 + replicas), dist_reduce_fx="sum")
        # The sums of w and w t in each bucket of groups.
        self.add_state("group_sums", self.sums.new_zeros(2, _BUCKETS, 2), dist_reduce_fx="sum")
        # The sum of w times the variance among the replicas.
        self.add_state("noise", self.sums.new_zeros(2), dist_reduce_fx="sum")

    def update(
        self,
        numerator: Tensor,
        denominator: Tensor,
        weights: Sequence[Tensor | None] = (None, None),
        groups: Sequence[Tensor | None] = (None, None),
    ) -> None:
        """Add the (N,) log-ratios of some rows of each side, or (N, K) those of the replicas."""
        for side, heights in enumerate((numerator.double(), denominator.double())):
            if not (term := self.terms[side]):
                continue
            w = heights.new_ones(len(heights)) if (own := weights[side]) is None else own.double()
            if heights.ndim == 2:
                self.replica_sums[side] += w @ pad(term(heights), (1, 0), value=1.0)
                self.noise[side] += w @ (heights - heights.mean(1, keepdim=True)).square().mean(1)
                heights = heights.mean(1)
            t = w * term(heights)
            if (group := groups[side]) is None:
                self.sums[side] += torch.stack([w, t, w * w, w * t, t * t]).sum(1)
            else:
                self.sums[side, :2] += (both := torch.stack([w, t], 1)).sum(0)
                self.group_sums[side].index_add_(0, group % _BUCKETS, both)

    def compute(self) -> Tensor:
        used = [term is not None for term in self.terms]
        mass, total, ww, wt, tt = self.sums[used].T
        mean = total / mass
        if not self.standard_error:
            return mean.sum()
        group_w, group_t = self.group_sums[used].unbind(2)
        units = mass.square() / (ww + group_w.square().sum(1))
        scale = (units / (units - 1).clamp_min(1)).sqrt() / mass
        alone = (tt - 2 * mean * wt + mean.square() * ww).clamp_min(0) @ scale.square()
        together = (scale @ (group_t - mean[:, None] * group_w)).square().sum()
        replica_mass = self.replica_sums[used, :1].clamp_min(1e-300)
        each = (self.replica_sums[used, 1:] / replica_mass).sum(0)
        bias = self.is_kl * (len(each) - 1) * (self.noise[used] / replica_mass[:, 0]).sum() / 2
        return (alone + together + (len(each) - 1) * each.var(correction=0) + bias.square()).sqrt()

"""f-divergences from the log-ratios of held-out rows, with their standard errors."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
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

    The error is that of sampling the held-out rows. It leaves out the error of the log-ratio.

    Args:
        name: kl, reverse_kl, jensen_shannon, squared_hellinger, total_variation or chi_squared;
            or logistic_loss, which is 2 log 2 for equal densities and ranks estimates.
        standard_error: Give the standard error in place of the estimate.

    Example:
        >>> Divergence("kl")(torch.tensor([1.0, 2.0]), torch.tensor([-7.0])).item()
        1.5
    """

    full_state_update = False
    sums: Tensor

    def __init__(self, name: str, standard_error: bool = False) -> None:
        super().__init__()
        self.terms, self.standard_error = _TERMS[name], standard_error
        # For each side, the sums of its term to the powers 0, 1 and 2.
        self.add_state("sums", torch.zeros(2, 3, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, numerator: Tensor, denominator: Tensor) -> None:
        """Add the log-ratios of some rows of each side."""
        powers = torch.arange(3, device=self.sums.device)[:, None]
        for side, log_ratio in enumerate((numerator, denominator)):
            if term := self.terms[side]:
                self.sums[side] += (term(log_ratio.double()) ** powers).sum(1)

    def compute(self) -> Tensor:
        rows, total, squares = self.sums[[term is not None for term in self.terms]].T
        if not self.standard_error:
            return (total / rows).sum()
        variances = (squares - total.square() / rows).clamp_min(0) / (rows - 1).clamp_min(1)
        return (variances / rows).sum().sqrt()

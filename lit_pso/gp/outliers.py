"""Telling outliers, which a mean may ignore, from a long tail, which it may not."""

from scipy import stats
from torch import Tensor

_GROSS = 5.0  # In robust standard deviations.
_ONE_SIDED = 7  # So many errors on one side, and none on the other, are no accident.
_CHANCE = 2e-4


def robust_std(errors: Tensor) -> Tensor:
    """The standard deviation of the bulk of (N, ...) errors, from their median size."""
    return errors.abs().quantile(0.5, dim=0) / stats.norm.ppf(0.75)


def gross(errors: Tensor) -> Tensor:
    """The mask of the errors that lie far outside the bulk."""
    return errors.abs() > _GROSS * robust_std(errors)


def excess(errors: Tensor) -> float:
    """The root mean square of (N,) errors over that of their bulk. Gaussian errors give about 1."""
    return float(errors.square().mean().sqrt() / robust_std(errors))


def t_statistic(values: Tensor) -> float:
    """The sum of (N,) values, in standard deviations of a sum with random signs."""
    return float(values.sum() / values.norm().clamp_min(1e-300))


def is_skewed(errors: Tensor) -> bool:
    """Whether (N,) errors lean to one side, so that the centre of their bulk is not their mean.

    Example:
        >>> import torch
        >>> bulk, far = torch.linspace(-1, 1, 200), torch.arange(50.0, 60.0)
        >>> is_skewed(torch.cat([bulk, far])), is_skewed(torch.cat([bulk, far, -far]))
        (True, False)
    """
    far = errors[gross(errors)].unique()  # A copied row counts once.
    fewer = min(int((far > 0).sum()), int((far < 0).sum()))
    return bool(
        (fewer == 0 and len(far) >= _ONE_SIDED)
        or stats.binom.cdf(fewer, len(far), 0.5) < _CHANCE
        or stats.norm.sf(abs(t_statistic(errors))) < _CHANCE
    )

"""One-parameter corrections to a model's confidence, fitted on held-out rows."""

from collections.abc import Callable

import torch
from torch import Tensor

__all__ = ["temperature", "variance_scale"]

# Each fit is pulled towards no correction with the weight of this many rows, so that a handful of
# validation rows cannot make a model overconfident.
_PRIOR_ROWS = 10


def variance_scale(errors: Tensor, variances: Tensor) -> Tensor:
    """Return the factor on the predictive variance that makes held-out errors most likely.

    It is the mean of error^2 / variance, for each output. Heavy tails make that mean less sure,
    and it is then pulled further towards 1.

    Args:
        errors: Targets minus predictive means, with shape (N,) or (N, C).
        variances: The predictive variances, noise included, with the same shape.

    Example:
        >>> import torch
        >>> variance_scale(torch.full((990,), 2.0), torch.ones(990))
        tensor(3.9700)
    """
    squares = errors.square() / variances
    kurtosis = squares.square().mean(0) / squares.mean(0).square()
    prior = _PRIOR_ROWS * ((kurtosis.nan_to_num() - 1) / 2).clamp(min=1)
    return (squares.sum(0) + prior) / (len(errors) + prior)


def likeliest_scale(log_probs: Callable[[float], Tensor]) -> Tensor:
    """Return the same factor for any likelihood, given the rows' log-likelihoods under a factor."""
    logs = torch.linspace(-2.5, 2.5, 51, dtype=torch.float64, device="cpu")
    fits = torch.stack([log_probs(float(log.exp())).sum() for log in logs]).cpu()
    return logs[(fits - _PRIOR_ROWS / 4 * logs.square()).argmax()].exp()


def temperature(log_probs: Tensor, labels: Tensor) -> Tensor:
    """Return the T under which softmax(log p / T) makes held-out labels most likely.

    Temperature scaling (Guo et al., 2017), between 1/20 and 20, by bisection.

    Args:
        log_probs: The predicted log-probabilities, with shape (N, C).
        labels: The true classes, with shape (N,).

    Example:
        >>> import torch
        >>> overconfident = (2 * torch.tensor([0.8, 0.2]).log()).expand(10_000, 2)
        >>> round(temperature(overconfident, (torch.arange(10_000) % 5 == 0).long()).item(), 1)
        2.0
    """
    own = log_probs.gather(1, labels[:, None]).sum()
    log_t, step = log_probs.new_zeros(()), 1.5
    for _ in range(24):
        expected = ((log_probs / log_t.exp()).softmax(1) * log_probs).sum()
        # The log-likelihood's slope in log T, plus that of a Gaussian prior on log T.
        slope = (expected - own) / log_t.exp() - _PRIOR_ROWS / 2 * log_t
        log_t, step = log_t + step * slope.sign(), step / 2
    return log_t.exp()

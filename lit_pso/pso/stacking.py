"""Weights for averaging fitted densities."""

from torch import Tensor


def stacking_weights(log_probs: Tensor) -> Tensor:
    """The mixture weights that best explain held-out points, found by EM.

    Each density is also given a tenth of a point, so a few rows cannot rule any of them out.

    Args:
        log_probs: The (N, K) log-densities of N held-out points under K densities.
    """
    likelihood = log_probs.double().softmax(1).nan_to_num(1.0)
    weights = likelihood.new_ones(likelihood.shape[1])
    for _ in range(100):
        weights = weights * (likelihood.T @ (likelihood @ weights).reciprocal()) + 0.1
    return (weights / weights.sum()).to(log_probs.dtype)

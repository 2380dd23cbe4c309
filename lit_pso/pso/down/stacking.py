"""Weights for averaging fitted densities."""

import torch
from torch import Tensor


def stacking_weights(log_probs: Tensor, weight: Tensor | None = None) -> Tensor:
    """The (..., K) mixture weights that best explain held-out points, found by EM.

    Each density is also given a tenth of a point, so a few rows cannot rule any of them out.

    Args:
        log_probs: The (..., N, K) log-densities of N held-out points under K densities.
        weight: The points' (N,) weights, in rows.
    """
    likelihood = log_probs.double().softmax(-1).nan_to_num(1.0).contiguous()
    rows = 1.0 if weight is None else weight[:, None]
    shares = torch.ones_like(likelihood[..., :1, :].mT)
    for _ in range(100):
        shares = shares * (likelihood.mT @ (rows / (likelihood @ shares))) + 0.1
    return (shares / shares.sum(-2, keepdim=True))[..., 0].to(log_probs.dtype)

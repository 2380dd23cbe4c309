"""Factors for adding up several estimates of one log-ratio, from rows that none of them saw."""

import torch
from scipy.optimize import nnls
from torch import Tensor
from torch.nn.functional import pad, softplus

_LEAST_GAIN = 3.0  # In nats over all rows, beyond equal densities. Chance seldom gives as much.
_RIDGE = 1.0
_ITERATIONS = 12


def combine(heights: Tensor, sign: Tensor, weight: Tensor) -> tuple[Tensor, float]:
    """The factors, none negative, and last the constant, that have the least logistic loss.

    All are zero unless they beat equal densities by more than chance. The loss is returned too.

    Args:
        heights: The (N, estimates) held-out log-ratios, in float64.
        sign: 1 for up rows, and -1 for down rows.
        weight: The rows' weights, with the same sum on both sides.
    """
    signed = sign[:, None] * pad(heights.nan_to_num(0.0), (0, 1), value=1.0)
    factors = signed.new_zeros(signed.shape[1])

    def loss(factors: Tensor) -> Tensor:
        return softplus(-factors @ signed.T) @ weight

    blind, lengths = loss(factors), 0.5 ** torch.arange(5, device=sign.device)[:, None]
    for _ in range(_ITERATIONS):
        step = _newton_goal(signed, weight, factors) - factors
        tried = factors + lengths * step
        factors = tried[loss(tried).argmin()]
        if step.abs().max() < 1e-3:
            break
    if blind - loss(factors) < _LEAST_GAIN:
        factors = torch.zeros_like(factors)
    return factors, float(2 * loss(factors) / weight.sum())


def _newton_goal(signed: Tensor, weight: Tensor, factors: Tensor) -> Tensor:
    """The least point of the loss's quadratic model at which only the constant may be negative."""
    wrong = (-signed @ factors).sigmoid()
    curvature = signed.T @ (signed * (weight * wrong * (1 - wrong))[:, None])
    target = curvature @ factors + signed.T @ (weight * wrong)
    root = torch.linalg.cholesky(curvature + _RIDGE * torch.ones_like(factors).diag_embed())
    white = torch.linalg.solve_triangular(root, target[:, None], upper=False)[:, 0]
    both_signs = torch.column_stack([root.T, -root.T[:, -1]])
    goal = factors.new_tensor(nnls(both_signs.cpu().numpy(), white.cpu().numpy(), maxiter=999)[0])
    return torch.cat([goal[:-2], goal[-2:-1] - goal[-1:]])

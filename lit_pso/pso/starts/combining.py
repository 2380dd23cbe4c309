"""Factors for adding up several estimates of one log-ratio, from rows that none of them saw."""

import math

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit
from torch import Tensor
from torch.nn.functional import pad

_LEAST_GAIN = 3.0  # In nats over all rows, beyond equal densities. Chance seldom gives as much.


def combine(heights: Tensor, sign: Tensor, weight: Tensor) -> tuple[Tensor, float]:
    """The factors, none negative, and last the constant, that have the least logistic loss.

    They have a standard normal prior, and all are zero unless they beat equal densities by more
    than chance. The loss is returned too.

    Args:
        heights: The (N, estimates) held-out log-ratios, in float64.
        sign: 1 for up rows, and -1 for down rows.
        weight: The rows' weights, with the same sum on both sides.
    """
    signed = (sign[:, None] * pad(heights.nan_to_num(0.0), (0, 1), value=1.0)).numpy(force=True)
    rows = weight.numpy(force=True)
    unit = 1 / np.sqrt(1 + rows @ signed**2 / 4)  # Each factor's standard error, at the start.

    def objective(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        margin = signed @ (factors := unit * scaled)
        gradient = factors - (rows * expit(-margin)) @ signed
        return factors @ factors / 2 - rows @ log_expit(margin), unit * gradient

    bounds = [(0, None)] * heights.shape[1] + [(None, None)]
    factors = unit * minimize(objective, 0 * unit, jac=True, bounds=bounds).x
    blind, loss = math.log(2) * rows.sum(), -rows @ log_expit(signed @ factors)
    if not blind - loss >= _LEAST_GAIN:
        factors, loss = 0 * factors, blind
    return heights.new_tensor(factors), float(2 * loss / rows.sum())

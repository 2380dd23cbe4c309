"""Ranges around a column's values, whose ends give away none of them."""

import math

import numpy as np
from torch import Tensor


def roundest(low: float, high: float) -> float:
    """A number from `low` to `high` with as few digits as any.

    Example:
        >>> roundest(64.83, 65.2), roundest(-1270.0, -960.0)
        (65.0, -1000.0)
    """
    if low <= 0 <= high:
        return 0.0
    first = math.floor(math.log10(max(-low, high)))
    for digits in range(-first, 17 - first):
        if low <= (number := round(float(low + high) / 2, digits)) <= high:
            return number
    return float(high)


def blunted(x: Tensor, scale: Tensor) -> Tensor:
    """Numbers rounded to a power of two that lies between a quarter and a half of their scale."""
    step = (scale / 2).clamp(1e-20, 1e20).log2().floor().exp2()
    return (x / step).round() * step


def tail_length(ranked: np.ndarray) -> float:
    """How far the last of some ordered values lies beyond the ten, or the 1%, before it."""
    before = min(max(10, len(ranked) // 100), len(ranked) // 2)
    return float(abs(ranked[-1] - ranked[-1 - before]))


def fence(ranked: np.ndarray, nearest: float, farthest: float) -> float:
    """A round number between so many tail lengths above the greatest of some ascending values."""
    length = tail_length(ranked)
    return roundest(ranked[-1] + nearest * length, ranked[-1] + farthest * length)

"""Estimators that need only products with the kernel matrix, and so suit curl-free kernels."""

import itertools
import warnings
from abc import abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lit_pso.core.errors import require_positive
from lit_pso.core.solvers import conjugate_gradients
from lit_pso.score.estimator import ScoreEstimator
from lit_pso.score.gram import Gram
from lit_pso.score.kernels import IMQ, Kernel

_MAX_ITERATIONS = 1000
_TOLERANCE = 1e-4


class _Iterative(ScoreEstimator):
    """A regularised solution of L score = -zeta, where L is the kernel's integral operator."""

    @abstractmethod
    def _invert(
        self, operator: Callable[[Tensor], Tensor], z: Tensor, regulariser: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The a and c of a zeta + K c / M, given the product with K / M and zeta at the samples."""

    def _solve(self, samples: Tensor, regulariser: Tensor) -> None:
        gram, count = Gram.of(self.kernel, samples, samples), samples.shape[-2]
        residual = self._stein_residual(gram)
        a, c = self._invert(lambda c: gram.times(c) / count, residual, regulariser)
        self.centres, self.zeta_weight = samples, a
        self.coefficients = (c - a * self.precision * samples) / count


class Tikhonov(_Iterative):
    """Score matching with a penalty on the kernel norm (Sriperumbudur et al., 2017).

        score = K c - zeta / penalty,   where (K + M penalty I) c = zeta / penalty at the samples

    Args:
        width: The kernel's width, in median distances between the samples. None tunes it.
        penalty: The weight of the squared norm. None tunes it.
        kernel: The kernel.
        whiten: Measure distances by the covariance of a Gaussian fit. False is as published.
        gaussian: Start from that fit's score. `ScoreEstimator` has more on both.
        max_samples: Use a random subset of the samples where there are more than this.

    Example:
        >>> estimator = Tikhonov(width=1.0, penalty=0.01).fit(torch.randn(100, 3))
        >>> estimator.unnormalized_log_prob(torch.zeros(5, 3)).shape
        torch.Size([5])
    """

    _regulariser_name = "penalty"

    def __init__(
        self,
        width: float | None = None,
        penalty: float | None = None,
        kernel: Kernel = IMQ(curl_free=True),  # noqa: B008
        whiten: bool = True,
        gaussian: bool | None = None,
        max_samples: int = 2048,
    ) -> None:
        super().__init__(width, penalty, kernel, whiten, gaussian, max_samples)
        require_positive(penalty=penalty)

    def _regularisers(self, samples: int, features: int) -> Sequence[float]:
        return [3.0**-power for power in range(9)]

    def _invert(
        self, operator: Callable[[Tensor], Tensor], z: Tensor, regulariser: Tensor
    ) -> tuple[Tensor, Tensor]:
        return -1 / regulariser, shifted_solve(operator, z, regulariser) / regulariser


class NuMethod(_Iterative):
    """Accelerated gradient steps on the score-matching loss, stopped early (Zhou et al., 2020).

    This is the nu-method with nu = 1. Its t steps smooth about as a Tikhonov penalty of 1 / t^2.

    Args:
        width: The kernel's width, in median distances between the samples. None tunes it.
        steps: The number of steps. None tunes it.
        kernel: The kernel.
        whiten: Measure distances by the covariance of a Gaussian fit. False is as published.
        gaussian: Start from that fit's score. `ScoreEstimator` has more on both.
        max_samples: Use a random subset of the samples where there are more than this.

    Example:
        >>> NuMethod(width=1.0, steps=20).fit(torch.randn(100, 3))(torch.zeros(5, 3)).shape
        torch.Size([5, 3])
    """

    _regulariser_name = "steps"

    def __init__(
        self,
        width: float | None = None,
        steps: int | None = None,
        kernel: Kernel = IMQ(curl_free=True),  # noqa: B008
        whiten: bool = True,
        gaussian: bool | None = None,
        max_samples: int = 2048,
    ) -> None:
        super().__init__(width, steps, kernel, whiten, gaussian, max_samples)
        require_positive(steps=steps)

    def _regularisers(self, samples: int, features: int) -> Sequence[float]:
        return [1, 2, 4, 6, 8, 11, 16, 23, 32, 45, 64, 90, 128]

    def _invert(
        self, operator: Callable[[Tensor], Tensor], z: Tensor, regulariser: Tensor
    ) -> tuple[Tensor, Tensor]:
        stops = set(regulariser.flatten().tolist())
        a = a_before = 0.0
        c = c_before = c_kept = torch.zeros_like(z)
        a_kept = torch.zeros_like(regulariser)
        for t in range(1, int(max(stops)) + 1):
            momentum = (t - 1) * (2 * t - 3) * (2 * t + 1) / ((t + 1) * (2 * t + 3) * (2 * t - 1))
            rate = 4 * (2 * t + 1) * t / ((t + 1) * (2 * t + 3))
            c, c_before = c + momentum * (c - c_before) - rate * (a * z + operator(c)), c
            a, a_before = a + momentum * (a - a_before) - rate, a
            if t in stops:
                a_kept, c_kept = (
                    a_kept.where(regulariser != t, a),
                    c.where(regulariser == t, c_kept),
                )
        return a_kept, c_kept


def shifted_solve(operator: Callable[[Tensor], Tensor], right: Tensor, shifts: Tensor) -> Tensor:
    """Solve (A + shift I) x = b for all (..., 1, 1) shifts, at the price of the smallest alone.

    Conjugate gradients' residuals for different shifts are multiples of each other, so the systems
    share their products with A (Jegerlehner, 1996). Each (M, d) matrix of b counts as one vector.
    """

    def inner(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum((-2, -1), keepdim=True).clamp(min=1e-300)

    least = shifts.min()
    directions, solutions, before = right, torch.zeros_like(right), inner(right, right)
    # Tikhonov's estimate divides the residual by the shift.
    enough = (before * (_TOLERANCE * least.clamp(max=1)) ** 2).clamp(min=1e-300)
    multiple = ratio = torch.ones_like(shifts)
    carried = torch.zeros_like(before)
    steps = conjugate_gradients(lambda v: operator(v) + least * v, right, inner)
    for rate, _, residual, size in itertools.islice(steps, _MAX_ITERATIONS):
        ratio = 1 / (1 + (shifts - least) * rate + rate * carried * (1 - ratio))
        solutions = solutions + rate * ratio * directions
        if (size <= enough).all():
            break
        momentum, multiple = size / before, multiple * ratio
        before, carried = size, momentum / rate
        directions = multiple * residual + momentum * ratio.square() * directions
    else:
        warnings.warn(
            f"Conjugate gradients did not converge in {_MAX_ITERATIONS} iterations, so the score "
            f"is inexact at a penalty of {float(least):.3g}. Use a larger one.",
            stacklevel=1,
        )
    return solutions

"""The Stein gradient estimator."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lit_pso.core.errors import UserError, require_positive
from lit_pso.score.estimator import ScoreEstimator
from lit_pso.score.gram import Gram, dot
from lit_pso.score.kernels import RBF, Kernel


class Stein(ScoreEstimator):
    """Stein's identity, inverted at the samples by ridge regression (Li and Turner, 2018).

        G = -(K + ridge I)^-1 M zeta

    A query gets its row of G with that query alone added to the samples. A Schur complement gives
    the row without a new solve.

    Args:
        width: The kernel's width, in median distances between the samples. None tunes it.
        ridge: What is added to the diagonal of K. None tunes it.
        kernel: The kernel, which must be diagonal.
        whiten: Measure distances by the covariance of a Gaussian fit. False is as published.
        gaussian: Start from that fit's score. `ScoreEstimator` has more on both.
        max_samples: Use a random subset of the samples where there are more than this.

    Example:
        >>> Stein(width=1.0, ridge=1.0).fit(torch.randn(100, 3))(torch.zeros(5, 3)).shape
        torch.Size([5, 3])
    """

    _regulariser_name = "ridge"

    inverse: Tensor
    ridge: Tensor

    def __init__(
        self,
        width: float | None = None,
        ridge: float | None = None,
        kernel: Kernel = RBF(),  # noqa: B008
        whiten: bool = True,
        gaussian: bool | None = None,
        max_samples: int = 2048,
    ) -> None:
        super().__init__(width, ridge, kernel, whiten, gaussian, max_samples)
        require_positive(ridge=ridge)
        if kernel.curl_free:
            raise UserError("Stein takes a diagonal kernel. Tikhonov is its curl-free relative.")
        self._keep("inverse", "ridge")

    def _regularisers(self, samples: int, features: int) -> Sequence[float]:
        return [4.0**power for power in range(4, -6, -1)]

    def _solve(self, samples: Tensor, regulariser: Tensor) -> None:
        gram, count = Gram(self.kernel, samples, samples), samples.shape[-2]
        eye = torch.eye(count, dtype=samples.dtype, device=samples.device)
        self.inverse = torch.cholesky_inverse(
            torch.linalg.cholesky(gram.matrix + regulariser * eye)
        )
        self.centres, self.ridge = samples, regulariser
        # With a Gaussian fit, the ridge shrinks G towards that fit's score, not towards zero.
        target = -self.ridge * self.precision * samples - count * gram.zeta()
        self.coefficients = self.inverse @ target

    def _scores(self, gram: Gram) -> Tensor:
        weights, complement = self._regression(gram)
        own = gram.offsets((1 + weights) * gram.slopes) - self.ridge * self.precision * gram.x
        return (own - gram.times(self.coefficients)) / complement

    def _divergence(self, gram: Gram, scores: Tensor) -> Tensor:
        weights, complement = self._regression(gram)
        x, y, slopes = gram.x, gram.y, gram.slopes
        # The sum over m and n of inverse_mn grad k(x, y_m) . grad k(x, y_n).
        solved = slopes @ self.inverse * slopes
        paired = dot(x, gram.offsets(solved) - solved @ y)
        paired = paired + dot(slopes @ (self.inverse * (y @ y.mT)), slopes)
        own = dot(1 + weights, gram.laplacians) + paired - self.ridge * self.precision * x.shape[-1]
        of_complement = 2 * dot(scores, gram.offsets(weights * slopes))
        return (own - gram.divergence(self.coefficients) + of_complement) / complement

    def _regression(self, gram: Gram) -> tuple[Tensor, Tensor]:
        """Each query's ridge regression on the samples, and the Schur complement that it leaves."""
        weights = gram.matrix @ self.inverse
        return weights, 1 + self.ridge - dot(weights, gram.matrix)

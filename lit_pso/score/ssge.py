"""The spectral Stein gradient estimator."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.solvers import solve_factored
from lit_pso.core.spectral import Eigenpairs, nystrom_weights, top_eigenpairs
from lit_pso.core.waits import host_sync_allowed
from lit_pso.score.estimator import ScoreEstimator
from lit_pso.score.geometry import spread
from lit_pso.score.gram import Gram
from lit_pso.score.kernels import RBF, Kernel

_FLOOR = 1e-10  # Eigenvalues below this share of the largest give eigenfunctions full of rounding.
_SQUARED_FLOOR = 1e-7  # The same for the iteration, which squares the matrix.
_ITERATIONS = 2
_BLOCK = 2048
_AVERAGED, _PLENTY = 8, 5000


class SSGE(ScoreEstimator):
    """The score as a series in the kernel's eigenfunctions psi_j (Shi, Sun and Zhu, 2018).

        score(x) = -sum over j <= J of psi_j(x) mean_m grad psi_j(x_m)

    The error jumps about as J changes, so no single choice is safe. On up to 5,000 samples a tuned
    estimate is therefore the mean of the eight best candidates.

    Args:
        width: The kernel's width, in median distances between the samples. None tunes it.
        eigenfunctions: The number J, or as a fraction below 1, the share of the eigenvalues' sum
            that they hold. None tunes it.
        kernel: The kernel.
        whiten: Measure distances by the covariance of a Gaussian fit. False is as published.
        gaussian: Start from that fit's score. `ScoreEstimator` has more on both.
        max_centres: With more samples than this, the eigenfunctions are sums over a random subset
            of them. All samples still count, at a cost that is linear in their number. A
            curl-free kernel takes d times fewer centres.

    Example:
        >>> samples = torch.randn(300, 2, generator=torch.Generator().manual_seed(0))
        >>> SSGE().fit(samples)(torch.tensor([[1.0, -1.0]])).round()
        tensor([[-1.,  1.]])
    """

    _regulariser_name = "eigenfunctions"
    _tuning_samples = 20_000

    def __init__(
        self,
        width: float | None = None,
        eigenfunctions: int | float | None = None,
        kernel: Kernel = RBF(),  # noqa: B008
        whiten: bool = True,
        gaussian: bool | None = None,
        max_centres: int = 1024,
    ) -> None:
        super().__init__(width, eigenfunctions, kernel, whiten, gaussian, max_samples=None)
        require_positive(max_centres=max_centres)
        whole = eigenfunctions is None or (isinstance(eigenfunctions, int) and eigenfunctions >= 0)
        if not whole and not 0 < (eigenfunctions or 0) < 1:
            raise UserError(
                f"eigenfunctions is {eigenfunctions}. Give a whole number, or a share between 0 "
                "and 1 such as 0.99."
            )
        self.max_centres = max_centres

    def _regularisers(self, samples: int, features: int) -> Sequence[float]:
        most = min(samples * (features if self.kernel.curl_free else 1), self.max_centres)
        counts = {round(2 ** (i / 3)) for i in range(int(3 * math.log2(most)) + 1)}
        return sorted(counts | {0, min(most, features + 1)})

    def _averaged(self, samples: int) -> int:
        return _AVERAGED if samples <= _PLENTY else 1

    def _unshuffled_limit(self, features: int) -> int:
        return max(1, self.max_centres // features) if self.kernel.curl_free else self.max_centres

    def _solve(self, samples: Tensor, regulariser: Tensor) -> None:
        self.centres = spread(samples, self._unshuffled_limit(samples.shape[-1]))
        gram = Gram.of(self.kernel, self.centres, self.centres)
        self.zeta_weight = samples.new_zeros(())
        if self.centres is samples and not host_sync_allowed():
            inverse = _truncated_inverse(gram.matrix, regulariser)
            terms = inverse.mT @ gram.stacked(self._stein_residual(gram)) * samples.shape[-2]
            self.coefficients = -(inverse @ terms).flatten(-2).unflatten(-1, samples.shape[-2:])
            return
        pairs = _above_floor(top_eigenpairs(gram.matrix))
        values, weights = pairs.values, nystrom_weights(pairs)
        if self.centres is samples:
            # A curl-free kernel's matrix has d rows for each sample.
            weights = weights * math.sqrt(samples.shape[-2] / weights.shape[-2])
            residual = self._stein_residual(gram)
        else:
            values, weights, residual = self._over_all(samples, values, weights)
        terms = weights.mT @ gram.stacked(residual) * _kept(values[..., None], regulariser)
        self.coefficients = -(weights @ terms).flatten(-2).unflatten(-1, self.centres.shape[-2:])

    def _over_all(
        self, samples: Tensor, values: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Turn the centres' eigenfunctions into those of all samples, within the same span.

        They are orthonormal only over the centres, and left so, they would bring the error of
        that few samples. This also gives the Stein residual at the centres, in the same pass.
        """
        basis = weights * values[..., None, :].sqrt()  # Of equal norms in the kernel's space.
        moments = residual = samples.new_zeros(())
        for block in samples.split(_BLOCK, -2):
            gram = Gram.of(self.kernel, self.centres, block)
            features, share = basis.mT @ gram.matrix, block.shape[-2] / samples.shape[-2]
            moments = moments + features @ features.mT / samples.shape[-2]
            residual = residual + share * self._stein_residual(gram)
        values, rotation = _above_floor(top_eigenpairs(moments))
        return (
            values,
            basis @ rotation * values.rsqrt().where(values > 0, 0)[..., None, :],
            residual,
        )


def _above_floor(pairs: Eigenpairs) -> Eigenpairs:
    """Drop the pairs that are lost in rounding. Where a batch differs, zero their eigenvalues."""
    usable = pairs.values > _FLOOR * pairs.values[..., :1]
    count = int(usable.sum(-1).max())
    return Eigenpairs((pairs.values * usable)[..., :count], pairs.vectors[..., :count])


def _truncated_inverse(matrix: Tensor, setting: Tensor) -> Tensor:
    """Q (Q' K Q)^-1, for an orthonormal basis Q of the eigenvectors that are kept.

    A GPU waits for an eigendecomposition, and not for the QR steps of orthogonal iteration. They
    find that space but for some mixing among the eigenvalues next to the cut.
    """
    square = matrix @ matrix
    basis = torch.linalg.qr(square).Q
    for _ in range(_ITERATIONS):
        basis = torch.linalg.qr(square @ basis).Q
    reduced = basis.mT @ matrix @ basis
    values = reduced.diagonal(dim1=-2, dim2=-1)[..., None]
    kept = _kept(values, setting) & (values > _SQUARED_FLOOR * values[..., :1, :])
    reduced = reduced.where(kept & kept.mT, torch.diag_embed(torch.ones_like(values[..., 0])))
    return solve_factored(torch.linalg.cholesky_ex(reduced).L, basis.mT * kept).mT


def _kept(values: Tensor, setting: Tensor) -> Tensor:
    """Which (..., k, 1) eigenvalues a count keeps, or for a share, the fewest that hold it."""
    held_before = (values.cumsum(-2) - values) / values.sum(-2, keepdim=True)
    index = torch.arange(values.shape[-2], device=values.device)[:, None]
    return torch.where(setting < 1, held_before < setting, index < setting)

"""Sums of a kernel over a set of points, and their derivatives, with no Q x M x d tensor."""

from functools import cached_property

import torch
from torch import Tensor

from lit_pso.score.kernels import Kernel


def square_distances(x: Tensor, y: Tensor) -> Tensor:
    """Return the (..., Q, M) values of |x - y|^2. Rounding can leave one just below zero."""
    return x.square().sum(-1)[..., None] + y.square().sum(-1)[..., None, :] - 2 * x @ y.mT


class Gram:
    """A diagonal kernel between (..., Q, d) points x and (..., M, d) points y.

    Every estimator is built from two vector fields of x:

        K c  = sum_m K(x, y_m) c_m,       for (..., M, d) coefficients c
        zeta = mean_m div_y K(x, y_m)

    By Stein's identity, zeta estimates -E[K(x, y) score(y)] if the y are samples.
    """

    def __init__(self, kernel: Kernel, x: Tensor, y: Tensor) -> None:
        self.kernel, self.x, self.y = kernel, x, y
        self.t = square_distances(x, y)

    @staticmethod
    def of(kernel: Kernel, x: Tensor, y: Tensor) -> "Gram":
        """The class that suits the kernel."""
        return (CurlFreeGram if kernel.curl_free else Gram)(kernel, x, y)

    @cached_property
    def matrix(self) -> Tensor:
        """The matrix that multiplies `stacked` coefficients."""
        return self.kernel.profile(self.t)

    @cached_property
    def slopes(self) -> Tensor:
        """The (..., Q, M) numbers g for which div_x K(x, y) = g (x - y)."""
        return 2 * self._derivative(1)

    @cached_property
    def laplacians(self) -> Tensor:
        """The (..., Q, M) divergences in x of g (x - y)."""
        return self.x.shape[-1] * self.slopes + 4 * self.t * self._derivative(2)

    def stacked(self, vectors: Tensor) -> Tensor:
        """(..., M, d) vectors in the layout that `matrix` takes."""
        return vectors

    def times(self, c: Tensor) -> Tensor:
        """The (..., Q, d) values of K c."""
        return self.matrix @ c

    def zeta(self) -> Tensor:
        """The (..., Q, d) values of zeta."""
        return -self.offsets(self.slopes) / self.y.shape[-2]

    def divergence(self, c: Tensor) -> Tensor:
        """The (..., Q, 1) divergence of K c."""
        return self.projections(self.slopes, c)

    def zeta_divergence(self) -> Tensor:
        """The (..., Q, 1) divergence of zeta."""
        return -self.laplacians.mean(-1, keepdim=True)

    def offsets(self, weights: Tensor) -> Tensor:
        """Return sum_m w_m (x - y_m), for (..., Q, M) weights."""
        return weights.sum(-1, keepdim=True) * self.x - weights @ self.y

    def projections(self, weights: Tensor, c: Tensor) -> Tensor:
        """Return sum_m w_m (x - y_m) . c_m, with shape (..., Q, 1)."""
        return dot(self.x, weights @ c) - weights @ dot(self.y, c)

    def _derivative(self, order: int) -> Tensor:
        return self.kernel.profile(self.t, order)


class CurlFreeGram(Gram):
    """The same for a curl-free kernel, whose divergences are those of the profile -Laplacian p."""

    @cached_property
    def matrix(self) -> Tensor:
        r = self.x[..., :, None, :] - self.y[..., None, :, :]
        along, across = (part[..., None, None] for part in self._parts)
        eye = torch.eye(r.shape[-1], dtype=r.dtype, device=r.device)
        blocks = along * eye + across * r[..., :, None] * r[..., None, :]
        return blocks.transpose(-3, -2).flatten(-4, -3).flatten(-2)

    def stacked(self, vectors: Tensor) -> Tensor:
        return vectors.flatten(-2)[..., None]

    def times(self, c: Tensor) -> Tensor:
        along, across = self._parts
        return along @ c + self.offsets(across * (self.x @ c.mT - dot(self.y, c).mT))

    def potential(self, c: Tensor) -> Tensor:
        """The (..., Q, 1) function whose gradient is K c."""
        return self.projections(self._parts[0], c)

    def zeta_potential(self) -> Tensor:
        """The (..., Q, 1) function whose gradient is zeta."""
        return -self._derivative(0).mean(-1, keepdim=True)

    @cached_property
    def _parts(self) -> tuple[Tensor, Tensor]:
        return -2 * self.kernel.profile(self.t, 1), -4 * self.kernel.profile(self.t, 2)

    def _derivative(self, order: int) -> Tensor:
        first, second = (self.kernel.profile(self.t, order + i) for i in (1, 2))
        return -(2 * self.x.shape[-1] + 4 * order) * first - 4 * self.t * second


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Return the (..., 1) inner products along the last axis."""
    return (a * b).sum(-1, keepdim=True)

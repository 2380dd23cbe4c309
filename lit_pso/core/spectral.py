"""Eigenpairs of a kernel matrix, and their extension to new points."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# Up to this size a full decomposition is as fast as an iteration.
_DIRECT_SIZE = 384


class Eigenpairs(NamedTuple):
    """The top of a symmetric matrix's spectrum.

    Attributes:
        values: The eigenvalues l, in falling order, with shape (..., k).
        vectors: The orthonormal eigenvectors v, as columns, with shape (..., N, k).
    """

    values: Tensor
    vectors: Tensor

    @property
    def resolved(self) -> Tensor:
        """Which eigenvalues stand above the rounding of the largest. The rest are noise."""
        return self.values > 4 * torch.finfo(self.values.dtype).eps * self.values[..., :1]


def top_eigenpairs(matrix: Tensor, k: int | None = None) -> Eigenpairs:
    """Return the k largest eigenpairs of a positive semi-definite matrix.

    A few pairs of one large matrix come from `lanczos`, the rest from a full decomposition.

    Args:
        matrix: The matrix, with shape (..., N, N).
        k: How many pairs, at most N. By default all.

    Example:
        >>> top_eigenpairs(torch.diag(torch.tensor([1.0, 3.0, 2.0])), k=2).values
        tensor([3., 2.])
    """
    size = matrix.shape[-1]
    if k is not None and matrix.ndim == 2 and size > max(_DIRECT_SIZE, 10 * k):
        return lanczos(matrix.matmul, size, k, like=matrix)
    values, vectors = torch.linalg.eigh(matrix)
    return Eigenpairs(values.flip(-1)[..., :k].clamp(min=0), vectors.flip(-1)[..., :k])


def lanczos(
    matmul: Callable[[Tensor], Tensor], size: int, k: int, *, like: Tensor, block: int | None = None
) -> Eigenpairs:
    """Return the k largest eigenpairs of a positive semi-definite operator G, from products alone.

    Block Lanczos with full reorthogonalisation (Golub and Underwood, 1977). It stops when every
    |G v - l v| is below eps^(2/3) l, or lost in the rounding of the largest eigenvalue. The start
    is fixed, so the result is repeatable and no global random state is used.

    Args:
        matmul: Maps V, with shape (N, b), to G V.
        size: The number of rows N.
        k: How many pairs, at most N.
        like: A tensor with the operator's dtype and device.
        block: The number of columns b in each product, by default k. A narrow block needs fewer
            columns in all but more products, and is sure to find only b copies of an exactly
            repeated eigenvalue.

    Example:
        >>> scales = 0.5 ** torch.arange(100.0)
        >>> lanczos(lambda v: scales[:, None] * v, 100, k=3, like=scales).values
        tensor([1.0000, 0.5000, 0.2500])
    """
    eps = torch.finfo(like.dtype).eps
    generator = torch.Generator(like.device).manual_seed(0)
    fresh = like.new_empty(size, min(block or k, size)).normal_(generator=generator)
    basis, projected = like.new_empty(size, 0), like.new_empty(0, 0)
    while True:
        fresh = _orthonormal(fresh[:, : size - basis.shape[1]], basis)
        width = fresh.shape[1]
        basis = torch.cat([basis, fresh], dim=1)
        image = matmul(fresh)
        overlap = basis.T @ image
        projected = torch.nn.functional.pad(projected, (0, width, 0, width))
        projected[:, -width:] = overlap
        fresh = image - basis @ overlap
        if basis.shape[1] < min(k, size):
            continue
        values, rotation = torch.linalg.eigh(projected, UPLO="U")
        values, rotation = values.flip(0)[:k].clamp(min=0), rotation.flip(1)[:, :k]
        errors = (fresh @ rotation[-width:]).norm(dim=0)
        unconverged = errors > eps ** (2 / 3) * values + eps * values[0]
        if basis.shape[1] == size or not unconverged.any():
            return Eigenpairs(values, basis @ rotation)


def _orthonormal(columns: Tensor, basis: Tensor) -> Tensor:
    """Orthonormalise columns against each other and against an orthonormal basis."""
    # The second round repairs the directions that QR invents for dependent columns.
    for _ in range(2):
        columns = torch.linalg.qr(columns - basis @ (basis.T @ columns)).Q
    return columns


def nystrom(cross: Tensor | Callable[[Tensor], Tensor], pairs: Eigenpairs) -> Tensor:
    """Extend the eigenvectors of a kernel matrix g(X, X) to eigenfunctions at new points.

        psi_i(x) = sqrt(N) g(x, X) v_i / l_i

    On X this gives sqrt(N) v_i, whose mean square is 1 (Williams and Seeger, 2001). An eigenvalue
    that is not `resolved` has no extension, and gives a column of zeros.

    Args:
        cross: The matrix g(x, X), with shape (Q, N), or a function that multiplies by it.
        pairs: Eigenpairs of g(X, X).

    Returns:
        The eigenfunctions' values, with shape (Q, k).

    Example:
        >>> x = torch.tensor([[1.0], [-1.0]])
        >>> nystrom(torch.tensor([[3.0]]) @ x.T, top_eigenpairs(x @ x.T, k=1)).abs()
        tensor([[3.0000]])
    """
    weights = nystrom_weights(pairs)
    return cross(weights) if callable(cross) else cross @ weights


def nystrom_weights(pairs: Eigenpairs) -> Tensor:
    """Return the (..., N, k) matrix W for which the eigenfunctions of `nystrom` are g(x, X) W."""
    values, vectors, resolved = pairs.values, pairs.vectors, pairs.resolved
    factors = resolved.to(values) * math.sqrt(vectors.shape[-2]) / values.where(resolved, 1)
    return vectors * factors[..., None, :]

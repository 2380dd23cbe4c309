"""The model kernel of any network: its matrix, its top eigenpairs and its eigenfunctions."""

from functools import partial

from torch import Tensor, nn

from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.spectral import Eigenpairs, lanczos, nystrom, top_eigenpairs
from lit_pso.ntk.jacobian import jacobians
from lit_pso.ntk.outputs import Output

__all__ = ["eigenfunctions", "eigenpairs", "gram"]

# The matrix of this many points takes 256 MiB in float32.
_LARGEST_FORMED = 8192


def gram(
    net: nn.Module,
    x: Tensor,
    x2: Tensor | None = None,
    *,
    output: Output = None,
    chunk_size: int | None = None,
) -> Tensor:
    """Return the exact model kernel, or empirical neural tangent kernel (Jacot et al., 2018).

        G[i, j] = grad f(x_i) . grad f(x2_j)

    Gradients are by the parameters that require them. The network runs in eval mode and is left
    as it was found. Dense and block-diagonal layers cost about as much as a kernel of their
    inputs; every other parameter takes per-sample gradients.

    Args:
        net: The network f, which maps a batch of N inputs to a tensor with N rows.
        x: N points, on the network's device.
        x2: M other points. By default x itself.
        output: For a network with several outputs, the index of one, or "trace" for the sum of
            their kernels.
        chunk_size: How many points go through the network at once. It changes time and memory,
            not the result. By default 256, or fewer if their gradients would pass 128 MiB.

    Returns:
        G, with shape (N, M). It carries no gradient.

    Example:
        >>> import torch
        >>> gram(nn.Linear(1, 1), torch.tensor([[1.0], [2.0]]))  # x x' + 1
        tensor([[2., 3.],
                [3., 5.]])
    """
    batches = (x,) if x2 is None else (x, x2)
    with jacobians(net, *batches, output=output, chunk_size=chunk_size) as (first, *second):
        return first.gram(*second)


def eigenpairs(
    net: nn.Module,
    x: Tensor,
    k: int = 16,
    *,
    output: Output = None,
    chunk_size: int | None = None,
    matrix_free: bool | None = None,
) -> Eigenpairs:
    """Return the k largest eigenpairs of the model kernel's matrix G on x.

    Gradient descent learns the part of a target along v_i at a rate proportional to l_i.

    Args:
        net: The network, as for `gram`.
        x: N points.
        k: How many pairs. At most N are returned.
        output: As for `gram`.
        chunk_size: As for `gram`.
        matrix_free: Whether to work from products G v = J (J' v), in memory linear in N, instead
            of forming G. By default, when N is above 8,192.

    Returns:
        The values l, with shape (k,), and the vectors v, with shape (N, k).

    Example:
        >>> import torch
        >>> values, vectors = eigenpairs(nn.Linear(1, 1), torch.tensor([[-2.0], [2.0]]))
        >>> values
        tensor([8., 2.])
    """
    require_positive(k=k)
    with jacobians(net, x, output=output, chunk_size=chunk_size) as (jacobian,):
        if not jacobian.values.isfinite().all():
            raise UserError(
                "The network's outputs are not all finite, so its kernel has no eigenpairs. "
                "Check the points and the weights for NaN and infinity."
            )
        if not (len(x) > _LARGEST_FORMED if matrix_free is None else matrix_free):
            return top_eigenpairs(jacobian.gram(), k)
        # Factored layers pay for each column of a product, per-sample gradients for each product.
        block = k if jacobian.rest else 4
        return lanczos(jacobian.matmul, len(x), k, like=jacobian.values, block=block)


def eigenfunctions(
    net: nn.Module,
    x: Tensor,
    pairs: Eigenpairs,
    queries: Tensor,
    *,
    output: Output = None,
    chunk_size: int | None = None,
) -> Tensor:
    """Evaluate the model kernel's eigenfunctions at new points, by the Nystrom extension.

        psi_i(q) = sqrt(N) g(q, x) v_i / l_i

    Args:
        net: The network, as for `gram`.
        x: The N points that gave `pairs`.
        pairs: The result of `eigenpairs`, for the same weights and `output`.
        queries: Q points q.
        output: As for `gram`.
        chunk_size: As for `gram`.

    Returns:
        The values, with shape (Q, k). On x, each column has mean square 1.

    Example:
        >>> import torch
        >>> net, x = nn.Linear(1, 1), torch.tensor([[-2.0], [2.0]])
        >>> eigenfunctions(net, x, eigenpairs(net, x), torch.tensor([[6.0]])).abs().round()
        tensor([[3., 1.]])
    """
    if len(pairs.vectors) != len(x):
        raise UserError(
            f"The eigenvectors are for {len(pairs.vectors)} points, but x has {len(x)}. "
            "Pass the points that `eigenpairs` was given."
        )
    with jacobians(net, queries, x, output=output, chunk_size=chunk_size) as (at_queries, at_x):
        return nystrom(partial(at_queries.matmul, other=at_x), pairs)

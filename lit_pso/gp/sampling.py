"""Random functions: from the prior's eigenfunction expansion, and from the posterior."""

from collections.abc import Callable

import torch
from gpytorch.kernels import Kernel
from gpytorch.models import ApproximateGP
from torch import Tensor

from lit_pso.core.precision import full_precision
from lit_pso.core.spectral import nystrom, top_eigenpairs
from lit_pso.gp.linalg import cholesky

__all__ = ["sample_posterior", "sample_prior"]


@full_precision
def sample_prior(
    kernel: Kernel,
    support: Tensor,
    count: int,
    terms: int | None = None,
    generator: torch.Generator | None = None,
) -> Callable[[Tensor], Tensor]:
    """Draw whole functions from a zero-mean GP prior, by Mercer's theorem.

        f = sum of eta_i phi_i,   with eta_i ~ N(0, mu_i)

    The eigenvalues mu and eigenfunctions phi are Nystrom estimates. So the draws have the kernel's
    covariance where the support is dense, and fade to zero far from it.

    Args:
        kernel: Any GPyTorch kernel. Leave it unchanged while the functions are in use.
        support: Samples of the inputs' distribution, with shape (M, D).
        count: How many functions.
        terms: How many eigenfunctions. By default all M.
        generator: The source of randomness, on the support's device.

    Returns:
        A differentiable map from inputs of shape (N, D) to values of shape (count, N).

    Example:
        >>> from gpytorch.kernels import RBFKernel
        >>> functions = sample_prior(RBFKernel(), torch.randn(100, 2), count=3, terms=20)
        >>> functions(torch.zeros(7, 2)).shape
        torch.Size([3, 7])
    """
    with torch.no_grad():
        pairs = top_eigenpairs(kernel(support).to_dense(), terms)
    eta = support.new_empty(count, len(pairs.values)).normal_(generator=generator)
    eta *= (pairs.values / len(support)).sqrt()
    return full_precision(lambda x: eta @ nystrom(kernel(x, support).to_dense(), pairs).T)


@full_precision
def sample_posterior(
    model: ApproximateGP, x: Tensor, count: int, generator: torch.Generator | None = None
) -> Tensor:
    """Draw the latent function jointly at N inputs, exactly, at a cost of N^3.

        f = mean + A' Ru z_u + B' Rv z_v + chol(Kxx - A'A - B'B) z,   with all z ~ N(0, I)

    The outputs share the one factorisation. It is direct at any size, where GPyTorch's `rsample`
    turns to a low-rank approximation above 800 inputs.

    Args:
        model: A GP on `SolveVariationalStrategy`, with one kernel for all its outputs.
        x: The inputs, with shape (N, D).
        count: How many draws.
        generator: The source of randomness, on the inputs' device.

    Returns:
        The draws, with shape (count, N) or (count, N, C).

    Example:
        >>> from gpytorch.kernels import RBFKernel
        >>> from lit_pso.gp import SparseGP
        >>> model = SparseGP(RBFKernel(), [torch.randn(4, 2)], outputs=3)
        >>> sample_posterior(model, torch.randn(5, 2), count=10).shape
        torch.Size([10, 5, 3])
    """
    strategy = model.variational_strategy
    q, projection = strategy.q, strategy.project(x)

    def spread(root: Tensor) -> Tensor:
        z = x.new_empty(*q.batch_shape, count, root.shape[-2]).normal_(generator=generator)
        return z @ root

    draws = q.function_mean(projection).unsqueeze(-2)
    residual = model.forward(x).lazy_covariance_matrix.to_dense()
    for block, features in zip(q.blocks, projection.features, strict=True):
        draws = draws + spread(block.function_root(features))
        residual = residual - features.T @ features
    draws = draws + spread(cholesky(residual.double(), strategy.jitter_val).T.to(x))
    return draws.movedim((-2, -1), (0, 1))

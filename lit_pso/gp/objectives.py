"""Objectives for a Gaussian likelihood that a minibatch can estimate, in nats per row."""

import math
from typing import Any

import torch
from gpytorch.models import ApproximateGP
from torch import Tensor
from torch.autograd.function import once_differentiable

from lit_pso.core.precision import full_precision
from lit_pso.core.solvers import solve_factored
from lit_pso.gp.closed_form import centred, residual_penalty
from lit_pso.gp.linalg import add_diagonal, cholesky, log_determinant

__all__ = ["exact_evidence", "gaussian_elbo"]


@full_precision
def gaussian_elbo(
    model: ApproximateGP,
    x: Tensor,
    y: Tensor,
    noise: Tensor | float,
    num_data: int,
    tighter: bool = False,
) -> Tensor:
    """Estimate the ELBO per row from a minibatch, summed over outputs.

        mean of [log N(y | mean, s2) - (variance - r) / (2 s2) - r / (2 s2)] - KL / N

    This equals GPyTorch's `VariationalELBO`, which lacks the tighter form.

    Args:
        model: A GP on `SolveVariationalStrategy`.
        x: The batch's inputs, with shape (B, D).
        y: Its targets, with shape (B,) or (B, C).
        noise: The noise variance s2: one, or one for each output.
        num_data: The number of rows N in the whole training set.
        tighter: Whether to charge log(1 + r / s2) / 2 in place of r / (2 s2).

    Example:
        >>> from gpytorch.kernels import RBFKernel
        >>> from lit_pso.gp import SparseGP
        >>> x, y = torch.randn(50, 2), torch.randn(50)
        >>> model = SparseGP(RBFKernel(), [x[:4], x[4:8]])
        >>> bool(gaussian_elbo(model, x, y, 0.1, 50, True) > gaussian_elbo(model, x, y, 0.1, 50))
        True
    """
    strategy = model.variational_strategy
    projection, noise = strategy.project(x), _column(noise, x)
    error = centred(y, strategy.q.function_mean(projection))
    spread = strategy.q.function_variance(projection) - projection.residual
    expected = -((2 * math.pi * noise).log() + (error.square() + spread) / noise) / 2
    expected = expected - residual_penalty(projection.residual, noise, tighter)
    return expected.mean(-1).sum() - strategy.kl_divergence().sum() / num_data


@full_precision
def exact_evidence(
    model: ApproximateGP, x: Tensor, y: Tensor, noise: Tensor | float, mask: Tensor | None = None
) -> Tensor:
    """Return log N(y | mean, Kxx + s2 I) per row under the model's prior, summed over outputs.

    On random subsets of a large table this is a cheap objective for the hyperparameters (Chen et
    al., 2020). A sparse bound with few points prefers too much noise and too smooth a kernel;
    this has no such bias. The factorisation is direct at any size, where GPyTorch's turns
    iterative above 800 rows.

    Args:
        model: A GP whose `forward` gives the prior.
        x: The inputs, with shape (N, D).
        y: The targets, with shape (N,) or (N, C).
        noise: The noise variance s2: one, or one for each output.
        mask: Which of the rows count, by default all.

    Example:
        >>> from gpytorch.kernels import RBFKernel
        >>> from lit_pso.gp import SparseGP
        >>> x, y = torch.zeros(1, 2), torch.zeros(1)
        >>> round(exact_evidence(SparseGP(RBFKernel(), [x]), x, y, noise=1.0).item(), 3)
        -1.266
    """
    prior, noise = model.forward(x), _column(noise, x)
    covariance = prior.lazy_covariance_matrix.to_dense().double()
    # Outputs with the same noise are columns of one solve.
    errors = centred(y, prior.mean).double().reshape(len(noise), -1, len(x)).mT
    noisy = add_diagonal(covariance.expand(len(noise), -1, -1), noise)
    return gaussian_log_density(noisy, errors, mask)


def gaussian_log_density(covariance: Tensor, errors: Tensor, mask: Tensor | None) -> Tensor:
    """Return log N(e | 0, K) for each row that counts, for (B, N, N) K and (B, N, C) columns e."""
    if mask is None:
        return _GaussianLogDensity.apply(covariance, errors) / errors.shape[1]
    # A row that is left out becomes independent of the rest, with a density of 1 where it lies.
    apart = torch.diag_embed((~mask).to(covariance)) / (2 * math.pi)
    covariance = covariance.where(mask[:, None] & mask, apart)
    return _GaussianLogDensity.apply(covariance, errors * mask[:, None]) / mask.sum()


class _GaussianLogDensity(torch.autograd.Function):
    """The sum of log N(e | 0, K) over the columns e of a batch of matrices.

    With a = K^-1 e, the gradient in K is (a a' - K^-1) / 2. That takes a sixth of the arithmetic
    of differentiating through the Cholesky factorisation.
    """

    @staticmethod
    def forward(ctx: Any, covariance: Tensor, errors: Tensor) -> Tensor:
        factor = cholesky(covariance)
        weights = solve_factored(factor, errors)
        ctx.save_for_backward(factor, weights)
        volume = errors.shape[-1] * log_determinant(factor).sum()
        return -((errors * weights).sum() + volume + errors.numel() * math.log(2 * math.pi)) / 2

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        factor, weights = ctx.saved_tensors
        if factor.is_cpu:
            inverse = torch.cholesky_inverse(factor)
        else:  # A GPU waits for the checks in `cholesky_inverse`.
            eye = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
            inverse = solve_factored(factor, eye)
        twice = inverse.baddbmm(weights, weights.mT, beta=-weights.shape[-1])
        return twice.mul_(gradient / 2), -gradient * weights


def _column(noise: Tensor | float, like: Tensor) -> Tensor:
    """Return the noise variances with shape (1, 1) or (C, 1), or as they are if (C, N)."""
    noise = torch.as_tensor(noise, dtype=like.dtype, device=like.device)
    return noise if noise.ndim == 2 else noise.reshape(-1, 1)

"""The default kernel, and starting values for any kernel."""

import math

import torch
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import Kernel, RQKernel, ScaleKernel
from torch import Tensor

__all__ = ["default_kernel", "initialize_kernel"]


def log_scale(lower_bound: float) -> GreaterThan:
    """Return a constraint under which an optimiser's steps multiply a value, whatever its size."""
    return GreaterThan(lower_bound, transform=torch.exp, inv_transform=torch.log)


def default_kernel(features: int) -> ScaleKernel:
    """Return a scaled rational quadratic kernel with one lengthscale for each input.

        k(x, x') = s (1 + |(x - x') / l|^2 / (2 alpha))^-alpha

    It mixes RBF kernels of many widths, and learns how many: a large alpha suits a smooth target
    as well as an RBF kernel does, and a small one suits a rough target as well as a Matern kernel.

    Example:
        >>> default_kernel(3).base_kernel.lengthscale.shape
        torch.Size([1, 3])
    """
    base = RQKernel(
        ard_num_dims=features,
        lengthscale_constraint=log_scale(1e-4),
        alpha_constraint=log_scale(1e-3),
    )
    return ScaleKernel(base, outputscale_constraint=log_scale(1e-6))


@torch.no_grad()
def initialize_kernel(kernel: Kernel, x: Tensor, y: Tensor) -> None:
    """Set a kernel's lengthscales from the inputs' spread and its scales from the targets'.

    Two typical rows end up two lengthscales apart, so they are neither alike nor unrelated. The
    parts of a sum or a product are each set in the same way.

    Args:
        kernel: Any GPyTorch kernel. Parameters other than those two kinds stay as they are.
        x: Inputs, with shape (N, D).
        y: Targets, with shape (N,) or (N, C).

    Example:
        >>> kernel = default_kernel(2)
        >>> x = torch.tensor([[-1.0, -10.0], [1.0, 10.0]])
        >>> initialize_kernel(kernel, x, y=torch.tensor([3.0, 7.0]))
        >>> kernel.base_kernel.lengthscale.detach(), kernel.outputscale.detach()
        (tensor([[ 1., 10.]]), tensor(4.))
    """
    spread = _unit_if_constant(x.std(0, correction=0))
    for part in kernel.modules():
        if isinstance(part, ScaleKernel):
            part.outputscale = _unit_if_constant(y.var(0, correction=0).mean())
        elif isinstance(part, Kernel) and part.has_lengthscale:
            own = spread if part.active_dims is None else spread[part.active_dims]
            if part.lengthscale.shape[-1] == len(own):
                part.lengthscale = own * math.sqrt(len(own) / 2)
            else:
                part.lengthscale = (own.square().sum() / 2).sqrt()


def _unit_if_constant(spread: Tensor) -> Tensor:
    """Replace a spread too small for the constraints, which is that of a constant, by 1."""
    return spread.where(spread > 1e-3, 1.0)

"""Distances under which a kernel's second derivatives are right where two points meet."""

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from lit_pso.core.waits import host_sync_allowed


def with_smooth_distances(kernel: Kernel) -> Kernel:
    """Give `smooth_distance` to the parts of a kernel that can take it, and return the kernel."""
    for part in kernel.modules():
        usual = getattr(type(part), "covar_dist", None) is Kernel.covar_dist
        if usual and getattr(part, "nu", None) != 0.5:  # That Matern kernel has no derivative.
            vars(part)["covar_dist"] = smooth_distance
    return kernel


def smooth_distance(
    x1: Tensor,
    x2: Tensor,
    diag: bool = False,
    last_dim_is_batch: bool = False,
    square_dist: bool = False,
    **params: object,
) -> Tensor:
    """A stand-in for `Kernel.covar_dist`, whose clamp at zero has no curvature.

    A training row is often an inducing point, where that clamp would drop the point's whole term
    from the curvature of the mean. Here it changes values and no derivative. In a gradient step it
    also never asks whether x1 equals x2, which would wait for the device.
    """
    if (
        host_sync_allowed()
        and not diag
        and (x1 is x2 or (x1.shape == x2.shape and torch.equal(x1, x2)))
    ):
        usual: Tensor = Kernel.covar_dist(None, x1, x2, diag, last_dim_is_batch, square_dist)
        return usual
    if last_dim_is_batch:
        x1, x2 = x1.mT[..., None], x2.mT[..., None]
    if diag:
        squares = (x1 - x2).square().sum(-1)
    else:
        centre = x1.mean(-2, keepdim=True).detach()
        x1, x2 = x1 - centre, x2 - centre
        n1, n2 = x1.square().sum(-1, keepdim=True), x2.square().sum(-1, keepdim=True)
        left = torch.cat([-2 * x1, n1, torch.ones_like(n1)], -1)
        squares = left @ torch.cat([x2, torch.ones_like(n2), n2], -1).mT
        # A point is at no distance from itself, whatever the rounding.
        if not torch.compiler.is_exporting() and x1.shape == x2.shape:
            squares.detach().diagonal(dim1=-2, dim2=-1).masked_fill_((x1 == x2).all(-1), 0)
    # A root's derivatives cancel in the kernel, which they cannot do if they are infinite.
    squares.detach().clamp_min_(0 if square_dist else torch.finfo(squares.dtype).eps)
    return squares if square_dist else squares.sqrt()

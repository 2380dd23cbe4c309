"""Distances under which a kernel's second derivatives are right where two points meet."""

import torch
from gpytorch.kernels import Kernel
from torch import Tensor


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
    from the curvature of the mean. Here it changes values and no derivative.
    """
    if diag or x1 is x2 or (x1.shape == x2.shape and torch.equal(x1, x2)):
        usual: Tensor = Kernel.covar_dist(None, x1, x2, diag, last_dim_is_batch, square_dist)
        return usual
    if last_dim_is_batch:
        x1, x2 = x1.mT[..., None], x2.mT[..., None]
    centre = x1.mean(-2, keepdim=True).detach()
    x1, x2 = x1 - centre, x2 - centre
    n1, n2 = x1.square().sum(-1, keepdim=True), x2.square().sum(-1, keepdim=True)
    left = torch.cat([-2 * x1, n1, torch.ones_like(n1)], -1)
    squares = left @ torch.cat([x2, torch.ones_like(n2), n2], -1).mT
    # A root's derivatives cancel in the kernel, which they cannot do if they are infinite.
    squares.detach().clamp_min_(0 if square_dist else torch.finfo(squares.dtype).eps)
    return squares if square_dist else squares.sqrt()

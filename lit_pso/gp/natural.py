"""Natural gradients for q, as an ordinary optimiser."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lit_pso.core.precision import full_precision
from lit_pso.core.waits import without_waits
from lit_pso.gp.blocks import BlockVariationalDistribution
from lit_pso.gp.linalg import add_diagonal, times_inverse_root

__all__ = ["NaturalGradient"]


class NaturalGradient(torch.optim.Optimizer):
    """Natural-gradient descent on each block's N(m, S) (Salimbeni et al., 2018).

        S^-1 <- S^-1 + 2 lr dL/dS,    then    m <- m - lr S dL/dm

    L is the negative ELBO of the whole data set. The step is worked out from the ordinary
    gradients of m and R, so q keeps one form whichever optimiser trains it. With one block, a
    Gaussian likelihood and all the rows, one step of size 1 lands on the best q. With k blocks,
    keep the step below 2 / k. A block whose covariance is held at the prior has no curvature to
    scale its step by, and is left to the optimiser of the hyperparameters.

    Unlike `gpytorch.optim.NGD` it calls the closure, so Lightning's automatic optimisation works.

    Args:
        q: The variational distribution.
        num_data: The number of training rows. The loss is taken to be the negative ELBO per row.
        lr: The step size.

    Example:
        >>> q = BlockVariationalDistribution([1])
        >>> (q.kl_divergence() - 3 * q.blocks[0].mean.sum()).backward()
        >>> NaturalGradient(q, num_data=1, lr=1.0).step()
        >>> q.blocks[0].mean.item()
        3.0
    """

    def __init__(self, q: BlockVariationalDistribution, num_data: int, lr: float = 0.1) -> None:
        groups = [{"params": [b.mean, b.root]} for b in q.blocks if b.root is not None]
        super().__init__(groups, {"lr": lr, "num_data": num_data})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, after calling the closure if there is one."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            mean, root = group["params"]
            if mean.grad is not None and root.grad is not None:
                _move(mean, mean.grad, root, root.grad, group["lr"], group["num_data"])
        return loss


@torch.no_grad()
@full_precision
def _move(mean: Tensor, d_mean: Tensor, root: Tensor, d_root: Tensor, lr: float, rows: int) -> None:
    """Move one block along its natural gradient, in place."""
    lower, sharers = root.tril(), mean.numel() // root[..., 0].numel()
    # The lower triangle of R' dL/dR is that of H = 2 R' (dL/dS) R, and the new S is
    # R (I + lr H)^-1 R'. A shared covariance has the sum of its outputs' gradients.
    half = (lower.mT @ d_root).double() * (rows / sharers)
    curvature = half.tril() + half.tril(-1).mT
    # A likelihood that is not log-concave can ask for a negative precision. If a direction would
    # lose more than half of it, shorten the step by a bound on all of H's eigenvalues.
    unsafe = torch.linalg.cholesky_ex(add_diagonal(lr * curvature, 0.5)).info.any()
    bound = torch.linalg.matrix_norm(curvature @ curvature).amax().sqrt()
    size = (0.5 / bound).where(unsafe, lr)
    precision = add_diagonal(size * curvature, 1.0)
    with without_waits(failures=precision.new_zeros(())):
        root.copy_(times_inverse_root(lower.double(), precision))
    # A shared covariance knows the outputs' mean curvature. One output's can be C times that.
    step = rows * size.clamp(max=1 / sharers)
    mean.sub_(step * (d_mean.unsqueeze(-2) @ root @ root.mT).squeeze(-2))


def natural_and_adam(
    parameters: list[torch.nn.Parameter],
    q: BlockVariationalDistribution,
    rows: int,
    lr: float,
    natural_lr: float | None,
) -> list[torch.optim.Optimizer]:
    """Return natural gradients for q, unless `natural_lr` is None, and Adam for all the rest."""
    natural = [] if natural_lr is None else [NaturalGradient(q, rows, natural_lr)]
    taken = {
        p for optimizer in natural for group in optimizer.param_groups for p in group["params"]
    }
    return [torch.optim.Adam([p for p in parameters if p not in taken], lr, fused=True), *natural]

"""The PSO gradient."""

from torch import Tensor

from lit_pso.pso.instances import Instance


def force_loss(
    instance: Instance,
    up: Tensor,
    down: Tensor,
    log_down_at_up: Tensor | float = 0.0,
    log_down_at_down: Tensor | float = 0.0,
) -> Tensor:
    """A surrogate whose gradient is PSO's: -mean(M^U grad f) + mean(M^D grad f).

    The magnitudes are held constant, so they need no antiderivative. The value means nothing.

    Args:
        instance: The pair of magnitudes.
        up: The surface's heights at the up samples.
        down: Its heights at the down samples.
        log_down_at_up: log P^D at the up samples, for instances that use it.
        log_down_at_down: log P^D at the down samples.

    Example:
        >>> import torch
        >>> from lit_pso.pso import LDE
        >>> height = torch.zeros(1, requires_grad=True)
        >>> force_loss(LDE(), height, height).backward()  # Equal densities balance at zero.
        >>> height.grad
        tensor([0.])
    """
    push_up, _ = instance.magnitudes(up, log_down_at_up)
    _, push_down = instance.magnitudes(down, log_down_at_down)
    return (push_down * down).mean() - (push_up * up).mean()

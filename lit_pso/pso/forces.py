"""The PSO gradient."""

from torch import Tensor

from lit_pso.pso.instance import ANYWHERE, Instance, Points


def force_loss(
    instance: Instance,
    up: Tensor,
    down: Tensor,
    up_at: Points = ANYWHERE,
    down_at: Points = ANYWHERE,
) -> Tensor:
    """A surrogate whose gradient is PSO's: -mean(M^U grad f) + mean(M^D grad f).

    The magnitudes are held constant, so they need no antiderivative. The value means nothing.

    Args:
        instance: The pair of magnitudes.
        up: The surface's heights at the up samples.
        down: Its heights at the down samples.
        up_at: The up samples and their log P^D, for instances that use them.
        down_at: The same for the down samples.

    Example:
        >>> import torch
        >>> from lit_pso.pso import LDE
        >>> height = torch.zeros(1, requires_grad=True)
        >>> force_loss(LDE(), height, height).backward()  # Equal densities balance at zero.
        >>> height.grad
        tensor([0.])
    """
    push_up, _ = instance.magnitudes(up, up_at)
    _, push_down = instance.magnitudes(down, down_at)
    return (push_down * down).mean() - (push_up * up).mean()

"""The models' default optimisers, and making the one that a user names."""

from collections.abc import Callable, Iterable

import torch
from torch.optim import Optimizer

from lit_pso.core.errors import UserError, require_positive


class AdamW(torch.optim.AdamW):
    """Torch's fused AdamW, with the defaults that suit a PSO surface.

    Args:
        params: The parameters to train.
        lr: The peak learning rate.
        weight_decay: The decoupled weight decay.
    """

    def __init__(self, params: Iterable, lr: float = 0.01, weight_decay: float = 0.3) -> None:
        require_positive(lr=lr)
        super().__init__(params, lr=lr, weight_decay=weight_decay, fused=True)


class AdversarialAdam(torch.optim.Adam):
    """Torch's fused Adam with little momentum, which would make two opposed networks circle.

    Args:
        params: The parameters to train.
        lr: The peak learning rate.
        momentum: Adam's first beta.
    """

    def __init__(self, params: Iterable, lr: float = 0.002, momentum: float = 0.3) -> None:
        require_positive(lr=lr)
        super().__init__(params, lr=lr, betas=(momentum, 0.99), fused=True)


def new_optimizer(
    make: Callable[[Iterable], Optimizer], parameters: Iterable, lr: float | None
) -> Optimizer:
    """The optimiser that a model's `optimizer` argument makes, at the rate `lr` if given."""
    try:
        optimizer = make(parameters)
    except ValueError as error:
        raise UserError(f"--model.optimizer: {error}") from error
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UserError("--model.optimizer: LBFGS needs a fixed loss, and each step has its own.")
    for group in optimizer.param_groups:
        group["lr"] = lr or group["lr"]
        if isinstance(optimizer, torch.optim.Adam) and group["fused"] is group["foreach"] is None:
            group["fused"] = True
    return optimizer

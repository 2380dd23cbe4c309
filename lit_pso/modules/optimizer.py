"""The default optimiser, and the one that Lightning sees in place of each phase's own."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lit_pso.errors import require_positive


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


class PhaseOptimizer(Optimizer):
    """Steps whichever optimisers the current phase has: none, one or several.

    So each training step is one `global_step`, and a checkpoint holds only the state in use. It
    also runs Lightning's closure itself, which optimisers such as GPyTorch's NGD ignore.
    """

    def __init__(self) -> None:
        super().__init__([{"params": []}], {"lr": 0.0})
        self._idle = self.param_groups
        self._members: Sequence[Optimizer] = ()
        self._rates: list[float] = []
        self._resumed: list[dict[str, Any]] = []

    def use(self, optimizers: Sequence[Optimizer]) -> None:
        """Switch to these optimisers. Resuming restores their moments, not their settings."""
        for optimizer, state in zip(optimizers, self._resumed, strict=False):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        self._members, self._resumed = optimizers, []
        self.param_groups = [g for o in optimizers for g in o.param_groups] or self._idle
        self._rates = [group["lr"] for group in self.param_groups]

    def scale_rates(self, factor: float) -> None:
        """Set each learning rate to a multiple of the one that it was given."""
        for group, rate in zip(self.param_groups, self._rates, strict=True):
            group["lr"] = factor * rate

    def parameters(self) -> list[Tensor]:
        """The parameters that the last backward pass reached."""
        return [p for group in self.param_groups for p in group["params"] if p.grad is not None]

    def average_gradients(self) -> None:
        """Average the gradients over the devices, in one collective."""
        gradients = [p.grad for p in self.parameters() if p.grad is not None]
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        torch.distributed.all_reduce(flat)
        flat /= torch.distributed.get_world_size()
        for gradient, part in zip(
            gradients, flat.split([g.numel() for g in gradients]), strict=True
        ):
            gradient.copy_(part.view_as(gradient))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        result = closure() if closure else None
        for optimizer in self._members:
            optimizer.step()
        return result

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {"members": [o.state_dict()["state"] for o in self._members] or self._resumed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed = state_dict["members"]

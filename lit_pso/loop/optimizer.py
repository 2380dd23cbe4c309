"""The optimiser that Lightning sees in place of each phase's own."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lit_pso.core.errors import UserError
from lit_pso.core.phase import Phase

MakeScheduler = Callable[[Optimizer], LRScheduler]


class PhaseOptimizer(Optimizer):
    """Steps whichever optimisers the current phase has: none, one or several.

    So each training step is one `global_step`, and a checkpoint holds only the state in use. It
    also runs Lightning's closure itself, which optimisers such as GPyTorch's NGD ignore.

    Attributes:
        idle: A parameter that is never moved. A step without a loss gives Lightning this as one.
    """

    def __init__(self, device: torch.device) -> None:
        self.idle = torch.zeros((), device=device, requires_grad=True)
        super().__init__([self.idle], {"lr": 0.0})
        self._idle_groups = self.param_groups
        self._members: Sequence[Optimizer] = ()
        self._resumed: list[dict[str, Any]] = []

    def use(self, optimizers: Sequence[Optimizer], scheduler: MakeScheduler | None = None) -> None:
        """Switch to these optimisers. Resuming restores their moments, not their settings."""
        for optimizer, state in zip(optimizers, self._resumed, strict=False):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        self._members, self._resumed = optimizers, []
        self.param_groups = [g for o in optimizers for g in o.param_groups] or self._idle_groups
        self._rates = [group["lr"] for group in self.param_groups]
        self._scheduler, self._scheduled = scheduler and scheduler(optimizers[0]), 0
        if isinstance(self._scheduler, ReduceLROnPlateau):
            raise UserError(
                "lr_scheduler steps with the optimiser, which ReduceLROnPlateau cannot."
            )

    def set_rates(self, phase: Phase, step: int) -> None:
        """Follow the phase's schedule. Any scheduler rules the first optimiser, from step 0."""
        factor = phase.schedule((step + 0.5) / phase.steps)
        ruled = len(self._members[0].param_groups) if self._scheduler else 0
        for group, rate in zip(self.param_groups[ruled:], self._rates[ruled:], strict=True):
            group["lr"] = factor * rate
        while self._scheduler and self._scheduled < step:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                self._scheduler.step()
            self._scheduled += 1

    def expose_first(self, lr: float) -> None:
        """Show Lightning only the first optimiser, for its search to set the rate of."""
        self.param_groups = self._members[0].param_groups[:1]
        self.param_groups[0]["lr"] = lr

    def parameters(self) -> list[Tensor]:
        """The parameters that the last backward pass reached."""
        groups = (group for member in self._members for group in member.param_groups)
        return [p for group in groups for p in group["params"] if p.grad is not None]

    def average_gradients(self) -> None:
        """Average the gradients over the devices, in one collective."""
        if not (gradients := [p.grad for p in self.parameters() if p.grad is not None]):
            return
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        torch.distributed.all_reduce(flat)
        flat /= torch.distributed.get_world_size()
        parts = flat.split([gradient.numel() for gradient in gradients])
        for gradient, part in zip(gradients, parts, strict=True):
            gradient.copy_(part.view_as(gradient))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        result = closure() if closure else None
        for optimizer in self._members:
            optimizer.step()
        return result

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in (self.idle, *self.parameters()):
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {"members": [o.state_dict()["state"] for o in self._members] or self._resumed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._members, self._resumed = (), state_dict["members"]

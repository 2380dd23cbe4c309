"""What a model needs to be fitted in closed form, by one epoch that only adds up sums."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_pso.core.collectives import ProcessGroup


class NoLoss(nn.Module):
    """A loss of zero, for a step without gradients to return. No state dict holds its weight.

    Lightning then counts the step, and DDP has the one parameter that it insists on.
    """

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))

    def forward(self) -> Tensor:
        return 0 * self.weight

    def hand_over(self, optimizers: Iterable[Optimizer], parameters: Iterable[Tensor]) -> None:
        """Give an optimiser that was made from all parameters before the layers were, those too.

        That is when a stock `LightningCLI` makes the one that `--optimizer` names.
        """
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                if any(parameter is self.weight for parameter in group["params"]):
                    group["params"][:] = trained

    def _save_to_state_dict(self, *args: Any) -> None:
        pass

    def _load_from_state_dict(self, *args: Any) -> None:
        pass


def total(sums: Sequence[Tensor], process_group: ProcessGroup) -> list[Tensor]:
    """The sums of all devices together. Each device's own stay as they are, to be added to."""
    return (
        list(sums)
        if process_group.size == 1
        else [process_group.all_reduce(own.clone()) for own in sums]
    )

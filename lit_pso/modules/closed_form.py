"""What a model needs to be fitted in closed form, by one epoch that only adds up sums."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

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

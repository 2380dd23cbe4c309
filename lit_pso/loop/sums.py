"""Sums over the rows of a pass, which the devices share out."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lit_pso.core.collectives import Team


class ShardedSums:
    """Each device adds its own rows. The devices' sums are added up only when the total is wanted.

    A phase must `gather` them, since a checkpoint has the first device's state.

    Args:
        zeros: Makes the sums over no rows.
        team: The devices.
        device: This one.

    Attributes:
        state: What the phase's `state` must be.
    """

    def __init__(
        self, zeros: Callable[[], Sequence[Tensor]], team: Team, device: torch.device
    ) -> None:
        self._zeros, self._team, self._device = zeros, team, device
        self.state: dict[str, Any] = {"sums": None, "shared": True}

    def own(self) -> list[Tensor]:
        """This device's sums, to add rows to in place."""
        sums = self._tensors()
        if self.state["shared"] and self._team.rank:
            for tensor in sums:
                tensor.zero_()  # The first device carries the last total into the next.
        self.state["shared"] = False
        return sums

    def total(self) -> list[Tensor]:
        """The sums over all devices."""
        self.gather()
        return self._tensors()

    def gather(self) -> None:
        """Add the devices' sums up, if any has added rows."""
        if not self.state["shared"]:
            for tensor in self._tensors():
                self._team.all_reduce(tensor)
        self.state["shared"] = True

    def _tensors(self) -> list[Tensor]:
        sums = [tensor.to(self._device) for tensor in self.state["sums"] or self._zeros()]
        self.state["sums"] = sums
        return sums

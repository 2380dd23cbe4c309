"""Points whose conditions are replaced by a learnt summary."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lit_pso.core.errors import UserError
from lit_pso.core.tensors import chunks

_CELLS = 2**20  # Of the conditions that pass through the network at once.


class Embed(nn.Module):
    """The map from points [y, x] to [s(y), x], with s a network.

    Only a down density's fit trains it. At all other times it is in eval mode.

    Args:
        net: The network s, from (N, given) to (N, summary).
        given: How many columns, from the first, are y.

    Example:
        >>> Embed(nn.Linear(9, 2), given=9)(torch.zeros(5, 10)).shape
        torch.Size([5, 3])
    """

    def __init__(self, net: nn.Module, given: int) -> None:
        super().__init__()
        self.net, self.given = net, given
        self._modes = [layer.training for layer in net.modules()]
        self._learnt = [name for name, p in net.named_parameters() if p.requires_grad]
        self._learning = False
        with torch.no_grad():
            trial = net.eval()(next(net.parameters(), torch.empty(0)).new_zeros(2, given))
        self._set_modes(self._modes)
        if trial.ndim != 2:
            raise UserError(f"An embedding must give (N, k) summaries, not {tuple(trial.shape)}.")
        self.summary = trial.shape[1]

    def forward(self, points: Tensor) -> Tensor:
        before = [layer.training for layer in self.net.modules()]
        self._set_modes([mode and self._learning for mode in self._modes])
        pieces = chunks(points[:, : self.given], max(256, _CELLS // self.given))
        summaries = torch.cat([self.net(rows) for rows in pieces])
        self._set_modes(before)
        return torch.cat([summaries.to(points.dtype), points[:, self.given :]], 1)

    def learnt_parameters(self) -> list[nn.Parameter]:
        """Those that the network did not come with frozen."""
        return [self.net.get_parameter(name) for name in self._learnt]

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Use dropout and batch statistics, in the layers that came in train mode."""
        self._learning = True
        try:
            yield
        finally:
            self._learning = False

    def _set_modes(self, modes: list[bool]) -> None:
        for layer, mode in zip(self.net.modules(), modes, strict=True):
            layer.training = mode

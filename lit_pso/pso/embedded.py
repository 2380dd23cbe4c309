"""Points whose conditions are replaced by a learnt summary."""

import torch
from torch import Tensor, nn

from lit_pso.core.errors import UserError

_CELLS = 2**20  # Of the conditions that pass through the network at once.


class Embed(nn.Module):
    """The map from points [y, x] to [s(y), x], with s a network.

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
        modes = {layer: layer.training for layer in net.modules()}
        with torch.no_grad():
            trial = net.eval()(next(net.parameters(), torch.empty(0)).new_zeros(2, given))
        for layer, mode in modes.items():
            layer.training = mode
        if trial.ndim != 2:
            raise UserError(f"An embedding must give (N, k) summaries, not {tuple(trial.shape)}.")
        self.summary = trial.shape[1]

    def forward(self, points: Tensor) -> Tensor:
        chunks = points[:, : self.given].split(max(256, _CELLS // self.given))
        summaries = torch.cat([self.net(rows) for rows in chunks])
        return torch.cat([summaries.to(points.dtype), points[:, self.given :]], 1)

"""How near points lie to the training points, as features for a surface."""

import torch
from torch import Tensor, nn

from lit_pso.core.tensors import chunks, register_optional

_GROUPS = 8
_FLOOR = 0.02  # In standard deviations. Nearer points count as this near.
_CHUNK = 2**18  # Distances that exist at once on a CPU.


class Neighbours(nn.Module):
    """The log-distances to the nearest training point, to about the second, and to the next few.

    Rows that nearly repeat others are common in real tables, and too fine for any smooth density.
    Each of some random groups of the points gives its nearest, which costs far less than a sort.

    Attributes:
        points: The whitened training points. Without any, there are no features.
    """

    points: Tensor
    whitening: Tensor

    def __init__(self) -> None:
        super().__init__()
        register_optional(self, "points")
        register_optional(self, "whitening")

    def fit(self, train: Tensor) -> None:
        """Keep these (N, d) points."""
        count, x = len(train) // _GROUPS * _GROUPS, train.double()
        eye = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
        self.whitening = torch.linalg.cholesky((x.T @ x + eye) / (len(x) + 1)).inverse().T.clone()
        self.points = x[torch.randperm(len(x), device=x.device)[:count]] @ self.whitening

    def forward(self, x: Tensor) -> Tensor:
        if not len(self.points):
            return x[:, :0]
        points, size = self.points.to(x), _CHUNK if x.is_cpu else 256 * _CHUNK
        pieces = chunks(x @ self.whitening.to(x), max(16, size // len(points)))
        lengths = points.square().sum(1)
        squares = torch.cat([_least_squares(rows, points, lengths) for rows in pieces])
        logs = (squares.sort(1).values.clamp(0, 1e12) + _FLOOR**2).log()
        return torch.cat([logs[:, :2], logs[:, 2:].mean(1, keepdim=True)], 1)


def _least_squares(x: Tensor, points: Tensor, lengths: Tensor) -> Tensor:
    """The (N, groups) squared distances to each group's nearest point."""
    scores = torch.addmm(lengths, x.detach(), points.T, alpha=-2).unflatten(1, (_GROUPS, -1))
    if not x.requires_grad:  # Finding where the least one is takes a CPU several times as long.
        return scores.amin(2) + x.square().sum(1, keepdim=True)
    starts = scores.shape[2] * torch.arange(_GROUPS, device=x.device)
    return (x[:, None] - points[starts + scores.argmin(2)]).square().sum(2)

"""The optimiser of inducing patches of unit length."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

_QUINTIC = 3.4445, -4.7750, 2.0315  # Jordan et al.'s coefficients, which lift small values fast.
_ITERATIONS = 3


class SphericalMuon(torch.optim.Optimizer):
    """Muon (Jordan et al., 2024) for matrices whose rows stay on the unit sphere.

    A step is Nesterov's, with its singular values evened out. Torch's own Muon does that in
    bfloat16, which most CPUs emulate slowly.

    Args:
        params: The matrices.
        lr: How far a typical row moves in a step, in radians.
        momentum: The decay of the running sum of gradients.

    Example:
        >>> row = torch.nn.Parameter(torch.tensor([[1.0, 0.0]]))
        >>> (-row[0, 1]).backward()
        >>> SphericalMuon([row], lr=0.75).step()
        >>> row.detach()
        tensor([[0.8000, 0.6000]])
    """

    def __init__(self, params: Iterable[Any], lr: float, momentum: float = 0.85) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, after calling the closure if there is one."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for rows in (p for p in group["params"] if p.grad is not None):
                total = self.state[rows].setdefault("total", torch.zeros_like(rows))
                total.mul_(group["momentum"]).add_(rows.grad)
                change = _unit(_evened(rows.grad.add(total, alpha=group["momentum"])))
                rows.copy_(normalize(rows.sub(change, alpha=group["lr"] * len(rows) ** 0.5)))
        return loss


def usual_rate(steps: int) -> float:
    """The peak rate for a fit of so many steps. Noise adds up as their root, and turns the rows."""
    return min(0.15, 1.3 / steps**0.5)


def _unit(matrix: Tensor) -> Tensor:
    return matrix / matrix.norm().clamp_min(1e-20)


def _evened(matrix: Tensor) -> Tensor:
    """Bring the singular values near 1, by Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return _evened(matrix.T).T
    (a, b, c), matrix = _QUINTIC, _unit(matrix)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix

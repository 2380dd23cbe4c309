"""Where the inducing points start."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from lit_pso.core.errors import require_positive
from lit_pso.core.precision import full_precision
from lit_pso.core.solvers import improve_centres
from lit_pso.gp.linalg import cholesky, solve_lower

__all__ = ["GreedyVariancePlacement", "KMeansPlacement", "Placement"]


class Placement(ABC):
    """A way to choose inducing points, in one round or several. A subclass gives `extend`.

    A round needs only the points so far and some rows.
    """

    def __post_init__(self) -> None:
        require_positive(**vars(self))

    def __call__(self, kernel: Kernel, x: Tensor, count: int) -> Tensor:
        """Return `count` points for the inputs x. They repeat if x has too few distinct rows."""
        points = x[:0]
        for size in self.rounds(count):
            rows = x[torch.randperm(len(x), device=x.device)[: self.rows(count)]]
            points = torch.cat([points, self.extend(kernel, rows, size, points)])
        return points

    def rounds(self, count: int) -> list[int]:
        """Return how many of the `count` points each round adds."""
        return [count]

    @abstractmethod
    def rows(self, count: int) -> int:
        """Return how many random rows a round wants to see, for `count` points in all."""

    @abstractmethod
    def extend(self, kernel: Kernel, x: Tensor, count: int, chosen: Tensor) -> Tensor:
        """Return `count` more points, given rows x and the points chosen so far."""


@dataclass(frozen=True)
class KMeansPlacement(Placement):
    """Cluster centres, with each input stretched by how much the kernel responds to it.

    Args:
        rows_per_point: How many rows are clustered for each point.
        iterations: The number of Lloyd iterations.

    Example:
        >>> from gpytorch.kernels import RBFKernel
        >>> x = torch.tensor([[0.0], [0.2], [5.0], [5.2]])
        >>> KMeansPlacement()(RBFKernel(), x, 2).sort(dim=0).values
        tensor([[0.1000],
                [5.1000]])
    """

    rows_per_point: int = 10
    iterations: int = 10

    def rows(self, count: int) -> int:
        return self.rows_per_point * count

    @torch.no_grad()
    @full_precision
    def extend(self, kernel: Kernel, x: Tensor, count: int, chosen: Tensor) -> Tensor:
        # Shuffled, because `unique` sorts, and every block should cover the whole input space.
        distinct, noise = x.unique(dim=0), torch.Generator().manual_seed(0)
        order = torch.randperm(max(count, len(distinct)), generator=noise, device="cpu")
        centres = distinct[order[:count] % len(distinct)]
        if len(distinct) <= count:
            return centres
        middle, stretch = x.mean(0), _sensitivity(kernel, x)
        centres, points = (centres - middle) * stretch, (x - middle) * stretch
        for _ in range(self.iterations):
            centres = improve_centres(centres, points, spherical=False)
        return centres / stretch + middle


def _sensitivity(kernel: Kernel, x: Tensor) -> Tensor:
    """Return how fast the prior's f changes along each input, relative to the fastest.

    For a smooth stationary kernel this is the inverse lengthscale. It is found by finite
    differences, so that it suits sums, products and kernels that have no lengthscale.
    """
    steps = 0.1 * x.std(0).clamp(min=1e-6)
    base = x[:16].repeat_interleave(len(steps), dim=0)
    moved = base + torch.diag(steps).repeat(len(x[:16]), 1)
    change = kernel(base, diag=True) + kernel(moved, diag=True) - 2 * kernel(base, moved, diag=True)
    speed = change.reshape(-1, len(steps)).mean(0).clamp(min=0).sqrt() / steps
    return (speed / speed.max()).nan_to_num(1.0).clamp(min=1e-3)


@dataclass(frozen=True)
class GreedyVariancePlacement(Placement):
    """Repeatedly the row whose variance the points so far explain least (Burt et al., 2020).

    This is a pivoted Cholesky factorisation. It covers the outskirts of the data better than
    k-means, and its dense parts worse.

    Args:
        candidates: How many random rows each round chooses from.
        points_per_round: How many points each round adds.

    Example:
        >>> from gpytorch.kernels import RBFKernel
        >>> x = torch.tensor([[0.0], [0.1], [0.2], [9.0]])
        >>> GreedyVariancePlacement()(RBFKernel(), x, 2).max()
        tensor(9.)
    """

    candidates: int = 2048
    points_per_round: int = 256

    def rounds(self, count: int) -> list[int]:
        size = self.points_per_round
        return [min(size, count - start) for start in range(0, count, size)]

    def rows(self, count: int) -> int:
        return self.candidates

    @torch.no_grad()
    @full_precision
    def extend(self, kernel: Kernel, x: Tensor, count: int, chosen: Tensor) -> Tensor:
        covariance = kernel(x).to_dense().double()
        jitter = 100 * torch.finfo(x.dtype).eps * covariance.diagonal().mean()
        if len(chosen):
            factor = cholesky(kernel(chosen).to_dense().double(), jitter)
            features = solve_lower(factor, kernel(chosen, x).to_dense().double())
            covariance = covariance - features.T @ features
        variance, picks = covariance.diagonal().clone(), []
        features = covariance.new_zeros(count, len(x))
        for index in range(count):
            pick = variance.argmax(keepdim=True)
            row = (covariance[pick] - features[:index, pick].T @ features[:index])[0]
            features[index] = row / variance[pick].clamp(min=jitter).sqrt()
            variance = (variance - features[index].square()).clamp(min=0)
            picks.append(pick)
        return x[torch.cat(picks)]

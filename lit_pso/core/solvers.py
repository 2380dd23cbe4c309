"""Small numerical routines that several methods share."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lit_pso.core.collectives import ALONE, ProcessGroup


def improve_centres(
    centres: Tensor, points: Tensor, spherical: bool, process_group: ProcessGroup = ALONE
) -> Tensor:
    """One k-means iteration on each device's (N, D) points. A centre that wins none stays."""
    offsets = -centres.square().sum(1) / 2
    nearest = torch.cat([torch.addmm(offsets, p, centres.T).argmax(1) for p in points.split(2048)])
    sums = process_group.all_reduce(centres.new_zeros(centres.shape).index_add_(0, nearest, points))
    counts = process_group.all_reduce(nearest.bincount(minlength=len(centres)))[:, None]
    moved = normalize(sums) if spherical else sums / counts.clamp_min(1)
    return torch.where(counts > 0, moved, centres)


def k_means(points: Tensor, count: int, spherical: bool) -> Tensor:
    """So many centres, from ten iterations on a random 20 points for each."""
    sample = points[torch.randint(len(points), (20 * count,), device=points.device)]
    centres = sample[:count]
    for _ in range(10):
        centres = improve_centres(centres, sample, spherical)
    return centres


def solve_factored(factor: Tensor, right: Tensor) -> Tensor:
    """Return (L L')^-1 B for a lower triangular L, without the checks of `cholesky_solve`."""
    half = torch.linalg.solve_triangular(factor, right, upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True)


def conjugate_gradients(
    operator: Callable[[Tensor], Tensor],
    residual: Tensor,
    inner: Callable[[Tensor, Tensor], Tensor],
    precondition: Callable[[Tensor], Tensor] = lambda v: v,
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Endless iterations on A x = b, from the residual of a first guess. The caller keeps x.

    Each gives the step's rate and direction, and then the new residual and its squared size.
    """
    direction = precondition(residual)
    size = inner(residual, direction)
    while True:
        image = operator(direction)
        rate = size / inner(direction, image)
        residual = residual - rate * image
        better = precondition(residual)
        size, before = inner(residual, better), size
        yield rate, direction, residual, size
        direction = better + size / before * direction


def cautious_choice(losses: Tensor, errors: float) -> tuple[Tensor, Tensor]:
    """The least mean plus so many standard errors of (candidates, N) losses, and its index."""
    bounds = losses.mean(1) + errors * losses.std(1, correction=0) / losses.shape[1] ** 0.5
    return bounds.min(), bounds.argmin()

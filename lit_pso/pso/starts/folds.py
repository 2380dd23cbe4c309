"""Cross-fitting: each of K replicas leaves out one fold of the rows, and is judged on that fold."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

_PRIME = 2**31 - 1
_GRID = 2**16  # Steps in one standard deviation. Rounding to them hides the last bits.
_MOST_COPIES = 10  # A row that occurs more often than this is a common value, and no copy.


class Sample(NamedTuple):
    """One side's rows, with their weights and their folds.

    Attributes:
        x: The (N, d) scaled points.
        weight: Their (N,) float64 weights, which sum to the effective number of rows.
        fold: The (N,) replicas that leave each row out.
        member: The (N,) networks that it judges. A network leaves out all rows of a value or none,
            so a value's rows judge that one, unless they are too many to be overfitted.
    """

    x: Tensor
    weight: Tensor
    fold: Tensor
    member: Tensor

    @classmethod
    def of(cls, x: Tensor, weight: Tensor | None, folds: int, group: Tensor | None = None) -> Self:
        """Assign rows to folds, by their `group` if they have one.

        Copies stay together. Rows that are equal by chance, because they are many or all columns
        have few values, are assigned one by one: no replica could learn their value otherwise.
        """
        if group is not None:
            fold = group.to(x.device) % folds
            return cls(x, effective(x, weight, group), fold, fold)
        _, value, counts = x.unique(dim=0, return_inverse=True, return_counts=True)
        values = (x.sort(0).values.diff(dim=0) != 0).sum(0).max()
        common = counts[value] > _MOST_COPIES
        by_chance = counts[value] > 1 if values < len(x) / _MOST_COPIES else common
        by_value, by_place = fold_of(x, folds), fold_of(x.new_ones(len(x), 1).cumsum(0) + x, folds)
        fold, member = (by_place.where(alone, by_value) for alone in (by_chance, common))
        return cls(x, effective(x, weight), fold, member)

    def kept(self, folds: int) -> Tensor:
        """The (K, N) weights of the rows in each replica."""
        return self.weight * (self.fold != torch.arange(folds, device=self.x.device)[:, None])

    def mean(self, values: Tensor) -> Tensor:
        """The weighted mean of (..., N) values."""
        return values.double() @ self.weight / self.weight.sum()

    def held_out(self, replica: Callable[[Tensor, int], Tensor]) -> Tensor:
        """Each row's values under the replica that left it out, along the first dimension."""
        folds = self.fold.unique().tolist()
        values = torch.cat([replica(self.x[self.fold == k], k) for k in folds])
        return values[self.fold.argsort(stable=True).argsort()]


Samples = tuple[Sample, Sample]


def fold_of(x: Tensor, folds: int) -> Tensor:
    """A fold for each of (N, d) scaled points, by a hash, so a row has it in whatever batch."""
    factors = (torch.arange(1, x.shape[1] + 1, device=x.device) * 48_271) ** 2 % _PRIME
    key = ((x * _GRID).round().long() % _PRIME * factors % _PRIME).sum(1) % _PRIME
    return (key * key + 16_807 * key) % _PRIME % folds


def kept_by_replicas(x: Tensor, group: Tensor | None, folds: int) -> Tensor:
    """For (N, d) scaled points, the (N, folds) weights that are 0 where a network omits one."""
    if folds == 1:
        return x.new_ones(len(x), 1)
    fold = fold_of(x, folds) if group is None else group % folds
    return (fold[:, None] != torch.arange(folds, device=x.device)).to(x)


def effective(x: Tensor, weight: Tensor | None, group: Tensor | None = None) -> Tensor:
    """The weights of some rows, scaled to sum to the number of independent rows they are worth.

    That is Kish's (sum w)^2 / sum w^2 over the design effect: the most by which the groups inflate
    the variance of a column's mean.

    Example:
        >>> effective(torch.randn(10, 1).repeat(5, 1), None, torch.arange(50) % 10).sum().round()
        tensor(10., dtype=torch.float64)
    """
    weight = (x.new_ones(len(x)) if weight is None else weight).to(x.device, torch.float64)
    weight = weight * weight.sum() / weight.square().sum()
    if group is None:
        return weight
    terms = weight[:, None] * (x - weight @ x.double() / weight.sum())
    totals = group_sums(terms.where(x.amax(0) > x.amin(0), 0), group.to(x.device))
    inflation = totals.square().sum(0) / terms.square().sum(0).clamp(min=1e-300)
    return weight / inflation.max().clamp(min=1)


def group_sums(values: Tensor, group: Tensor) -> Tensor:
    """The (G, ...) sums of (N, ...) values over each group, in the order of the groups' keys."""
    keys, index = group.unique(return_inverse=True)
    return values.new_zeros(len(keys), *values.shape[1:]).index_add(0, index, values)


def balanced(samples: Samples) -> tuple[Tensor, Tensor]:
    """For up's rows and then down's: signs, and weights under which the two sides count alike.

    A side's weights sum to the harmonic mean of the sides' sizes, which sets a ratio's noise.
    """
    rows = 2 / sum(1 / side.weight.sum() for side in samples)
    up, down = (rows * side.weight / side.weight.sum() for side in samples)
    return torch.cat([torch.ones_like(up), -torch.ones_like(down)]), torch.cat([up, down])

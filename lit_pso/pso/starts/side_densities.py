"""A cross-fitted density for each side of a ratio: of the columns together, or of each alone."""

import math
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn

from lit_pso.core.progress import tracked
from lit_pso.core.tensors import register_optional
from lit_pso.pso.down.em import Mixtures
from lit_pso.pso.down.stacking import stacking_weights
from lit_pso.pso.starts.folds import Sample, Samples

_PATIENCE, _LEAST_GAIN = 3, 0.1  # So many sizes in a row must gain so many nats a row.
_LEAST_SHARE = 0.03  # A size with less weight than this is not worth evaluating.
_MOST_COLUMNS = 40  # For mixtures of the columns together.
_WORK = 6e7  # A cap on rows x components x (d^2 + 60), which an iteration of EM costs.
_BINS = 256


class SideDensities(nn.Module):
    """For each side and replica, an average of Gaussian mixtures of growing size.

    The likelihood of the rows that each replica left out sets the average, and ends the growth.
    The density is a product over groups of the continuous columns, which a subclass chooses.

    Args:
        folds: The number of replicas.
        given: If positive, the down density is the product of the up density's marginals over the
            first so many columns and over the rest.

    Attributes:
        used: The indices of the columns that the densities are of. Empty until they are fitted.
    """

    sizes: ClassVar[tuple[int, ...]]
    used: Tensor

    def __init__(self, folds: int, given: int = 0) -> None:
        super().__init__()
        self.folds, self.given = folds, given
        self.sides = nn.ModuleList([nn.Module() for _ in range(1 if given else 2)])
        for side in self.sides:
            for name in Mixtures._fields:
                register_optional(side, name)
        register_optional(self, "used")
        self.given_used = 0  # How many of them are given columns.
        self.register_load_state_dict_post_hook(_count_given)

    def forward(self, x: Tensor, replica: int) -> Tensor:
        """The (N,) log-ratios of a replica's densities."""
        return (self.log_prob(0, x, replica) - self.log_prob(1, x, replica)).sum(1)

    def log_prob(self, side: int, x: Tensor, replica: int) -> Tensor:
        """The (N, groups) log-densities of the up side, 0, or of the down side, 1."""
        mixtures, points = self._mixtures(side).select(replica), self._groups(x)
        if not (side and self.given):
            return mixtures.log_prob(points).T
        parts = slice(self.given_used), slice(self.given_used, None)
        a, b = (mixtures.marginal(part).log_prob(points[..., part]) for part in parts)
        return (a + b).T

    def draw(self, side: int, like: Tensor) -> Tensor:
        """As many draws as `like` has rows, from all replicas. Unused columns are copied."""
        mixtures = self._mixtures(side)
        mixtures = Mixtures(*(part.transpose(0, 1).flatten(1, 2) for part in mixtures))

        def once() -> Tensor:
            noise = map(self._groups, (torch.rand_like(like), torch.randn_like(like)))
            rows = mixtures.draw(next(noise)[..., 0], next(noise)).transpose(0, 1).flatten(1)
            return like.index_copy(1, self.used.long(), rows.to(like))

        if side and self.given:
            return torch.cat([once()[:, : self.given], once()[:, self.given :]], 1)
        return once()

    @torch.no_grad()
    def fit(self, samples: Samples, continuous: Tensor) -> None:
        """Fit the columns in a mask with mixtures of each of `sizes` in turn, while they help."""
        if not self._suits(continuous):
            return
        self.used = continuous.nonzero().flatten().to(self.used)
        _count_given(self)
        for side, sample in zip(self.sides, samples, strict=False):
            fits, scores, totals = list[Mixtures](), list[Tensor](), list[float]()
            for size in tracked(self.sizes, "mixtures"):
                if totals[:-_PATIENCE] and max(totals) < max(totals[:-_PATIENCE]) + _LEAST_GAIN:
                    break
                if (new := self._fit(sample, size)) is not None:
                    fits.append(new)
                    scores.append(sample.held_out(self._scorer(new)))
                    totals.append(float(sample.mean(scores[-1].T).sum()))
            shares = stacking_weights(torch.stack(scores).permute(2, 1, 0), sample.weight).T
            kept = (shares.amax(1) > _LEAST_SHARE).nonzero().flatten().tolist()
            average = Mixtures.average([fits[k] for k in kept], shares[kept] / shares[kept].sum(0))
            for name, value in average._asdict().items():
                setattr(side, name, value)

    def likelihood(self, samples: Samples) -> float:
        """The two sides' mean held-out log-densities, added up."""
        if not len(self.used):
            return -math.inf
        up, down = (
            sample.mean(sample.held_out(lambda x, k, i=i: self.log_prob(i, x, k).sum(1)))  # type: ignore[misc]
            for i, sample in enumerate(samples)
        )
        return float(up + down)

    def _suits(self, continuous: Tensor) -> bool:
        """Whether there is a density to fit, for this mask of the continuous columns."""
        raise NotImplementedError

    def _groups(self, x: Tensor) -> Tensor:
        """The used columns of (N, features) rows, as (groups, N, d) points in float64."""
        raise NotImplementedError

    def _fit(self, sample: Sample, size: int) -> Mixtures | None:
        """A (replicas, groups) batch of mixtures, unless the size is too large."""
        raise NotImplementedError

    def _mixtures(self, side: int) -> Mixtures:
        own = self.sides[0 if self.given else side]
        return Mixtures(*(own.get_buffer(name).double() for name in Mixtures._fields))

    def _scorer(self, mixtures: Mixtures) -> Callable[[Tensor, int], Tensor]:
        return lambda x, replica: mixtures.select(replica).log_prob(self._groups(x)).T


class JointDensities(SideDensities):
    """Mixtures of all continuous columns together, which show modes and curves."""

    sizes = 1, 2, 3, 5, 8, 12, 18, 27, 40, 60, 90

    def _suits(self, continuous: Tensor) -> bool:
        parts = continuous.tensor_split([self.given] if self.given else [])
        return all(part.any() for part in parts) and int(continuous.sum()) <= _MOST_COLUMNS

    def _groups(self, x: Tensor) -> Tensor:
        return x[None, :, self.used.long()].double()

    def _fit(self, sample: Sample, size: int) -> Mixtures | None:
        d = len(self.used)
        rows = min(len(sample.x), 10_000, int(_WORK / (size * (d * d + 60))))
        if size > 1 and min(rows, float(sample.weight.sum())) < 3 * size * (d + 2):
            return None
        chosen = torch.randperm(len(sample.x), device=sample.x.device)[: rows if size > 1 else None]
        x, weight = self._groups(sample.x[chosen]), sample.kept(self.folds)[:, None, chosen]
        # Small samples can afford several starts, and gain most from their average.
        starts = min(4, max(1, 2000 // rows)) if size > 1 else 1
        iterations = 25 if size <= 12 else 12  # Many seeds lie close to where they will end.
        # A floor on the variances caps a mutual information, and a lone Gaussian cannot collapse.
        floor = x.new_full((1,), 1e-8 if self.given and size == 1 else 1e-5)
        fits = Mixtures.fit(x, weight.repeat(starts, 1, 1), size, iterations, floor)
        parts = [fits.select(slice(k * self.folds, (k + 1) * self.folds)) for k in range(starts)]
        return Mixtures.average(parts, x.new_full((starts,), 1 / starts))


class ColumnDensities(SideDensities):
    """A mixture for each continuous column alone, which shows skew and tails in any dimension.

    Attributes:
        trust: For each replica and column, the factor from 0 to 1 that its log-ratio has earned.
    """

    sizes = 1, 2, 3, 5, 8
    trust: Tensor

    def __init__(self, folds: int, given: int = 0) -> None:
        super().__init__(folds, given)
        register_optional(self, "trust")

    def shrunk(self, x: Tensor, replica: int) -> Tensor:
        """The log-ratios, without the noise of the columns in which the sides do not differ."""
        each = self.log_prob(0, x, replica) - self.log_prob(1, x, replica)
        return each @ self.trust[replica].double()

    @torch.no_grad()
    def fit(self, samples: Samples, continuous: Tensor) -> None:
        """Also set `trust` by James and Stein's rule, each replica from its own rows.

        Between equal distributions, a column's symmetric KL in units of 1 / N + 1 / M is about
        the number of its mixtures' parameters.
        """
        super().fit(samples, continuous)
        if not len(self.used):
            return
        binned, trust = [self._binned(sample) for sample in samples], []
        for replica in range(self.folds):
            up, down = (self._mixtures(side).select(replica) for side in range(2))
            rows = [weight[replica].sum(1) for _, weight, _ in binned]
            above, below = (
                ((up.log_prob(x) - down.log_prob(x)) * weight[replica]).sum(1) / count
                for (x, weight, _), count in zip(binned, rows, strict=True)
            )
            components = [1 / side.log_weight.exp().square().sum(1) for side in (up, down)]
            chance = 2 * (3 * torch.maximum(*components) - 1) * (1 / rows[0] + 1 / rows[1])
            trust.append(1 - chance / (above - below).maximum(chance))
        self.trust = torch.stack(trust).nan_to_num(0.0)

    def _suits(self, continuous: Tensor) -> bool:
        return not self.given and bool(continuous.any())

    def _groups(self, x: Tensor) -> Tensor:
        return x[:, self.used.long()].T[..., None].double()

    def _fit(self, sample: Sample, size: int) -> Mixtures | None:
        if size > 1 and sample.weight.sum() < 20 * size:
            return None
        x, weight, width = self._binned(sample)
        return Mixtures.fit(x, weight, size, 40, width.square() / 12 + 1e-5)

    def _binned(self, sample: Sample) -> tuple[Tensor, Tensor, Tensor]:
        """The (d, bins, 1) centres of each column's bins, their weights and their (d,) widths."""
        x = self._groups(sample.x)[..., 0]
        low, high = x.aminmax(dim=1, keepdim=True)
        width = (high - low) / (_BINS - 1) + 1e-9
        bins = ((x - low) / width).round().long()
        weight = x.new_zeros(self.folds, *x.shape[:1], _BINS)
        for own, kept in zip(weight, sample.kept(self.folds), strict=True):
            own.scatter_add_(1, bins, kept.expand_as(x))
        centres = low + width * torch.arange(_BINS, device=x.device)
        return centres[..., None], weight, width[:, 0]


def _count_given(densities: SideDensities, *_: object) -> None:
    densities.given_used = int((densities.used < densities.given).sum())

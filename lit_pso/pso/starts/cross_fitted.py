"""A table's log-ratio from several estimates, each fitted K times and judged on rows left out."""

import functools
from collections.abc import Callable, Sequence

import torch
from scipy.optimize import brentq
from torch import Tensor, nn
from torch.nn.functional import softplus

from lit_pso.core.tensors import register_optional
from lit_pso.pso.ratio import RatioRows, RatioSettings, TelescopedRatio, in_chunks
from lit_pso.pso.starts.combining import combine
from lit_pso.pso.starts.folds import Samples, balanced
from lit_pso.pso.starts.gaussians import Moments, quadratic
from lit_pso.pso.starts.side_densities import ColumnDensities, JointDensities, SideDensities
from lit_pso.pso.starts.trees import TreeSurface
from lit_pso.pso.starts.waymarks import Draw

PARTS = "means", "moments", "correlations", "columns", "mixtures", "trees", "network"
_APART = 0.25  # A logistic loss below this, as from 5% errors, leaves a gap with few rows in it.
_BETTER = 0.1  # Nats by which densities must beat the Gaussians, for bridges to pass through them.

Replica = Callable[[Tensor, int], Tensor]


class Members(nn.ModuleList):
    """Networks of one shape, whose output is their mean."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([member(x) for member in self]).mean(0)


class CrossFittedRatio(TelescopedRatio):
    """log P^U / P^D, as the mean of K replicas that each left out a fold of the rows.

    Where the samples overlap, a replica is a sum of `PARTS` with factors from the rows left out:
    log-ratios of fitted densities, a surface of trees, and a network that adds to the Gaussians.
    Where they do not, no classifier can tell a good ratio from a bad one. The densities are then
    chosen by their likelihood, and the network bridges each sample to its own.

    Args:
        surfaces: A network for each replica, with an output for each bridge.
        features: The number of columns.
        bridges: The most bridges that it can use.
        given: If positive, the down samples are the up samples with the first so many columns made
            independent of the rest.

    Attributes:
        factors: With one bridge, the factor on each of `PARTS`, and then a constant.
        through: With several, the densities that they pass through: 0 for Gaussians, 1 for
            `columns` and 2 for `mixtures`.
    """

    surface: Members
    forms: Tensor
    factors: Tensor
    through: Tensor

    def __init__(
        self, surfaces: Sequence[nn.Module], features: int, bridges: int, given: int = 0
    ) -> None:
        super().__init__(Members(surfaces), features, bridges)
        self.folds, self._most = len(surfaces), bridges
        self.columns = ColumnDensities(self.folds, given)
        self.mixtures = JointDensities(self.folds, given)
        self.trees = TreeSurface(self.folds)
        register_optional(self, "forms")
        self.register_buffer("factors", torch.zeros(len(PARTS) + 1, dtype=torch.float64))
        self.register_buffer("through", torch.tensor(0))
        self.read_buffers()

    def forward(self, x: Tensor) -> Tensor:
        return self.replicas(x).mean(1)

    def replicas(self, x: Tensor) -> Tensor:
        x, each = x.clamp(*self.box), range(self.folds)
        return torch.stack([self.replica(x, k) for k in each], 1).to(x.dtype)

    def replica(self, x: Tensor, index: int) -> Tensor:
        """One replica's log-ratios at N points inside the box."""
        if self._count > 1:
            heads = self._heads(self.surface[index], x)
            return self._gap(x, index) + (self.strength[: heads.shape[1]] * heads).sum(1)
        parts = self._parts()
        terms = [self.factors[i] * parts[i](x, index) for i in self._used]
        return sum(terms, 0 * x[:, 0] + self.factors[-1])

    def start(self, x: Tensor) -> Tensor:
        if self._count == 1:
            return super().start(x)
        return torch.stack([self._gap(x, k) for k in range(self.folds)]).mean(0).to(x.dtype)

    def heights(
        self, online: nn.Module, up: Tensor, down: Tensor, kept: Tensor
    ) -> tuple[Tensor, Tensor]:
        pairs = self.pairs(up, down)
        each = [pairs.pick(self._heads(net, pairs.x)) for net in online.children()]
        heights = torch.stack(each, 1)
        if not self.is_bridged:  # A point pushes only the networks that keep its fold.
            fixed = heights.detach()
            heights = self.start(pairs.x)[:, None] + fixed + kept * (heights - fixed)
        return heights.flatten(), pairs.x.repeat_interleave(self.folds, 0)

    def probed(self, online: nn.Module) -> nn.Module:
        return super().probed(next(online.children()))

    def read_buffers(self) -> None:
        super().read_buffers()
        self._through, self._used = int(self.through), self.factors[:-1].nonzero()[:, 0].tolist()

    @torch.no_grad()
    def fit(self, rows: RatioRows, settings: RatioSettings) -> None:
        """Fit all parts but the networks, and take several bridges if the samples lie apart."""
        assert rows.train
        self.use_bridges(1)
        moments = self._survey(rows.train)
        self._fit_gaussians(rows.train)
        self.columns.fit(rows.train, self.continuous)
        self.mixtures.fit(rows.train, self.continuous)
        if settings.bridges != 1:
            form = self.waymarks.fit(moments, [side * self.continuous for side in rows.val])
            if self._choose_densities(rows.train) < _APART or settings.bridges:
                self.coefficients.copy_(form)
                self.factors.zero_()
                self.use_bridges(self._most)
        if settings.trees and not self.is_bridged:
            self.trees.fit(rows.train, settings.trees)

    @torch.no_grad()
    def calibrate(self, rows: RatioRows) -> float:
        """Set the factors that suit the rows left out, and give those rows' logistic loss."""
        if self.is_bridged or rows.train is None:
            return super().calibrate(rows)
        self._widen_box(rows.train)
        if rows.fixed is None:
            rows.fixed = self._held_out_parts(rows.train, self._parts()[:-1])
        network = [side._replace(fold=side.member).held_out(self._network) for side in rows.train]
        heights = torch.column_stack([rows.fixed, torch.cat(network)])
        factors, loss = combine(heights, *balanced(rows.train))
        self.factors.copy_(factors)
        self.read_buffers()
        return loss

    @torch.no_grad()
    def normalise(self, samples: Samples) -> None:
        """Set the constant at which the held-out rows' forces balance, however many each side has.

        That is bridge sampling (Meng and Wong, 1996). It gains from down rows beyond the up rows.
        """
        if not self._used:  # Equal densities need no constant, and bridges have their own.
            return
        odds = (samples[0].weight.sum() / samples[1].weight.sum()).log()
        up, down = (side.held_out(self.replica).double() + odds for side in samples)

        def force(shift: float) -> float:
            pushes = (-up - shift).sigmoid(), (down + shift).sigmoid()
            return float(samples[0].weight @ pushes[0] - samples[1].weight @ pushes[1])

        self.factors[-1] += brentq(force, -100, 100, xtol=1e-5)

    def _fit_gaussians(self, samples: Samples) -> None:
        """Fit each replica's, and the `start` that the networks add to."""
        kept = zip(*(side.kept(self.folds) for side in samples), strict=True)
        up, down = (side.x for side in samples)
        self.forms = torch.stack([Moments.of(up, down, self.continuous, w).parts() for w in kept])
        factors, _ = combine(self._held_out_parts(samples, self._parts()[:3]), *balanced(samples))
        self.coefficients.copy_(torch.tensordot(factors[:3], self.forms.mean(0), 1))
        self.coefficients[-1, -1] += factors[-1]

    def _choose_densities(self, samples: Samples) -> float:
        """Take the likeliest for bridges to pass through, and give their ratio's logistic loss."""
        gaussians = self._gaussian_likelihood(samples) + _BETTER
        scores = [gaussians, self.columns.likelihood(samples), self.mixtures.likelihood(samples)]
        self.through.fill_(scores.index(max(scores)))
        self.read_buffers()
        sign, weight = balanced(samples)
        heights = self._held_out_parts(samples, [self._densities() or self._parts()[1]])[:, 0]
        return float(2 * softplus(-sign * heights) @ weight / weight.sum())

    def _parts(self) -> list[Replica]:
        """For each of `PARTS`, its log-ratio under a replica. One that is not fitted gives zero."""
        gaussians = [functools.partial(self._gaussians, index) for index in range(3)]
        fitted = self.columns.trust, self.mixtures.used, self.trees.leaves
        parts: list[Replica] = [self.columns.shrunk, self.mixtures, self.trees]
        others = zip(parts, fitted, strict=True)
        return [*gaussians, *(part if len(own) else _zero for part, own in others), self._network]

    def _gaussians(self, part: int, x: Tensor, replica: int) -> Tensor:
        form = self.forms[replica, part].double()
        return torch.cat([quadratic(form, rows) for rows in in_chunks(x)])

    def _network(self, x: Tensor, replica: int) -> Tensor:
        return self._heads(self.surface[replica], x)[:, 0]

    def _densities(self) -> SideDensities | None:
        return (None, self.columns, self.mixtures)[self._through]

    def _gap(self, x: Tensor, replica: int) -> Tensor:
        """The log-ratio of the two densities that the bridges lead to."""
        densities = self._densities()
        return densities(x, replica) if densities else super().start(x)

    def _draw(self) -> Draw | None:
        densities = self._densities()
        return densities.draw if densities else None

    def _held_out_parts(self, samples: Samples, parts: Sequence[Replica]) -> Tensor:
        columns = [torch.cat([side.held_out(part) for side in samples]).double() for part in parts]
        return torch.stack(columns, 1)

    def _gaussian_likelihood(self, samples: Samples) -> float:
        """The mean log-densities of the rows left out, under each side's Gaussian, added up."""
        columns = self.continuous > 0
        up, down = (side.x[:, columns] for side in samples)
        kept = zip(*(side.kept(self.folds) for side in samples), strict=True)
        used = columns[columns]
        forms = torch.stack([Moments.of(up, down, used, w).log_densities() for w in kept], 1)
        total = 0.0
        for side, x, own in zip(samples, (up, down), forms, strict=True):
            each = side._replace(x=x).held_out(lambda x, k, own=own: quadratic(own[k], x))  # type: ignore[misc]
            total += float(side.mean(each))
        return total


def _zero(x: Tensor, replica: int) -> Tensor:
    return x.new_zeros(x.shape[0])

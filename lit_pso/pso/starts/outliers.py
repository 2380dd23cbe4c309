"""How odd a row is among its nearest training rows, and how rare that is."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lit_pso.core.bending import bend_tails
from lit_pso.core.precision import full_precision
from lit_pso.core.tensors import even_steps, register_optional

_MOST_ROWS, _MOST_CELLS, _CHUNK = 16_384, 4_000_000, 512
_GAP_ROWS = 1024  # Each pattern of empty cells is calibrated anew, so it gets fewer rows.
_LEAST_CALIBRATING = 200
_SWEEPS, _SPARED = 3, 15  # In filling gaps: the passes, and the nearest rows that give last.
_NEIGHBOURS, _NEAREST, _DOF, _RIDGE = 50, 5, 8, 0.02
_BEND = 3.0  # In standard deviations. The local density sees farther values on a log scale.


class Oddness(NamedTuple):
    """(N,) scores, higher for odder rows; their p-values; and each column's (N, d) share."""

    score: Tensor
    p_value: Tensor
    shares: Tensor


class NeighbourDetector(nn.Module):
    """The soft maximum of two views of a row, each scaled by its spread over the training rows.

    One is the mean distance to the five nearest rows, in standard deviations. The other is a
    Student-t density fitted to the nearest 50, which sees a row leave a thin sheet. Each training
    row is scored with its group left out, and a p-value is the share of those scores that are as
    high. A row with empty cells is scored by distance alone, and is ranked among training rows
    whose same cells are hidden.

    Args:
        labels: For each column, its number of categories, or 0 if it holds numbers. A cell that is
            none of a column's categories is as far from other rows as a label that was seen once.

    Attributes:
        rows: The training rows that are kept, as standardised features with their gaps filled.

    Example:
        >>> detector = NeighbourDetector([0, 0])
        >>> detector.fit(torch.randn(99, 2), groups=torch.arange(99))
        >>> detector(torch.tensor([[0.0, 9.0], [torch.nan, 9.0]])).p_value.tolist()
        [0.01, 0.01]
    """

    units: Tensor
    rows: Tensor
    filled: Tensor
    groups: Tensor
    spacing: Tensor
    views: Tensor
    owners: Tensor

    def __init__(self, labels: Sequence[int]) -> None:
        super().__init__()
        self.labels = list(labels)
        for name in ("units", "rows", "filled", "groups", "spacing", "views"):
            register_optional(self, name)
        owners = torch.repeat_interleave(torch.tensor(self.labels) + 1)
        self.register_buffer("owners", owners, persistent=False)  # The column of each feature.

    @full_precision
    def fit(self, x: Tensor, groups: Tensor) -> None:
        """Keep (N, d) cells, NaN where empty. Rows with equal (N,) `groups` are one subject's."""
        groups = groups.unique(return_inverse=True)[1].to(self.groups)
        keys = torch.column_stack([groups, x.to(self.units).nan_to_num(math.inf)])
        keys = keys.unique(dim=0)  # Copies count once.
        most = min(_MOST_ROWS, _MOST_CELLS // len(self.owners))
        keys = keys[even_steps(len(keys), most, keys.device)]
        cells = keys[:, 1:].where(keys[:, 1:].isfinite(), math.nan)
        self.groups, self.filled = keys[:, 0].clone(), cells.isnan().to(keys)
        self.units = self._units(self._features(cells))
        self.rows = _completed(self._standardised(cells), self.groups)
        some = even_steps(len(keys), _CHUNK, keys.device)
        near = self.rows[_nearest(self.rows[some], self.rows, 10, self._same_group(some))]
        self.spacing = (_bent(near) - _bent(self.rows[some, None])).norm(dim=2).mean(1).median()
        self.views = self._calibration(torch.ones_like(cells[0], dtype=torch.bool))

    @full_precision
    def forward(self, x: Tensor) -> Oddness:
        z = self._standardised(x)
        score, p_value, parts = z.new_zeros(len(z)), z.new_zeros(len(z)), torch.zeros_like(z)
        patterns, pattern = (~x.isnan()).unique(dim=0, return_inverse=True)
        for index, known in enumerate(patterns):
            usual = self.views if known.all() else self._calibration(known)
            ranked = _soft_maximum(_scaled(usual, usual)).sort().values
            for own in (pattern == index).nonzero()[:, 0].split(_CHUNK):
                views, terms = self._views(z[own], known)
                score[own] = _soft_maximum(scaled := _scaled(views, usual))
                p_value[own] = share_as_high(score[own], ranked)
                weighted = (2 * scaled).softmax(1)[..., None] * as_shares(terms)
                parts[own[:, None], known[self.owners].nonzero()[:, 0]] = weighted.sum(1)
        return Oddness(score, p_value, z.new_zeros(x.shape).index_add(1, self.owners, parts))

    def _features(self, cells: Tensor) -> Tensor:
        """With the categories one-hot, and a last place in each for the labels never seen."""
        parts = []
        for count, column in zip(self.labels, cells.to(self.units).split(1, 1), strict=True):
            seen = column == torch.arange(count, device=column.device)
            one_hot = torch.cat([seen, ~seen.any(1, keepdim=True)], 1) + 0 * column
            parts.append(one_hot if count else column)
        return torch.cat(parts, 1)

    def _units(self, features: Tensor) -> Tensor:
        """Each feature's mean and scale. All labels of a category together count as one column."""
        mean, labels = features.nanmean(0).nan_to_num(), features.new_tensor(self.labels)
        variance = (features - mean).square().nanmean(0).nan_to_num()
        once = 1 / features.isfinite().sum(0).clamp(min=1)
        count = labels[self.owners]
        std = variance.where(count == 0, count * variance.maximum(once * (1 - once))).sqrt()
        constant = 1e-3 * mean.abs().where(mean != 0, 1)
        return torch.stack([mean, std.where(std > 1e-9 * mean.abs(), constant)])

    def _standardised(self, cells: Tensor) -> Tensor:
        return (self._features(cells) - self.units[0]) / self.units[1]

    def _same_group(self, own: Tensor, others: Tensor | slice = slice(None)) -> Tensor:
        return self.groups[own, None] == self.groups[others]

    def _kept(self, rows: Tensor, known: Tensor) -> Tensor:
        """As many of some rows' indices as a pattern of known columns may use."""
        return rows if known.all() else rows[even_steps(len(rows), _GAP_ROWS, rows.device)]

    def _calibration(self, known: Tensor) -> Tensor:
        """The views of the training rows that had the fewest of the known columns filled in."""
        filled = self.filled[:, known].sum(1)
        fewest = filled <= filled.sort().values[:_LEAST_CALIBRATING][-1]
        chunks = self._kept(fewest.nonzero()[:, 0], known).split(_CHUNK)
        return torch.cat([self._views(self.rows[own], known, own)[0] for own in chunks])

    def _views(self, z: Tensor, known: Tensor, own: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The (N, views) of rows by their known columns, and each feature's term in each view."""
        others = self._kept(torch.arange(len(self.rows), device=z.device), known)
        z, rows = z[:, known[self.owners]], self.rows[others][:, known[self.owners]]
        hidden = None if own is None else self._same_group(own, others)
        near = rows[_nearest(z, rows, _NEIGHBOURS if known.all() else _NEAREST, hidden)]
        squares = (near[:, :_NEAREST] - z[:, None]).square()
        found = [(squares.sum(2).sqrt().mean(1), squares.mean(1))]
        if known.all():
            found.append(local_student(_bent(z), _bent(near), self.spacing))
        views, terms = (torch.stack(each, 1) for each in zip(*found, strict=True))
        return views, terms


def local_student(z: Tensor, near: Tensor, spacing: Tensor) -> tuple[Tensor, Tensor]:
    """p(z)^(-1/d) under a Student-t fitted to each point's (N, K, d) neighbours.

    It also gives each feature's term in the squared Mahalanobis distance.
    """
    count, d = near.shape[1:]
    centred, error = near - near.mean(1, keepdim=True), z - near.mean(1)
    ridge = _RIDGE * (centred.square().mean((1, 2)) + spacing.square() / d) + 1e-4
    # Woodbury's identity keeps the work linear in the number of features.
    gram = centred @ centred.mT / (count * ridge[:, None, None])
    root = torch.linalg.cholesky(gram + torch.eye(count, device=z.device))
    along = centred.mT @ torch.cholesky_solve(centred @ error[..., None], root)
    terms = error * (error - along[..., 0] / (count * ridge[:, None])) / ridge[:, None]
    log_volume = d * ridge.log() / 2 + root.diagonal(dim1=1, dim2=2).log().sum(1)
    surprise = (_DOF + d) / 2 * (terms.sum(1).clamp(min=0) / _DOF).log1p() + log_volume
    return (surprise / d).exp(), terms


def share_as_high(score: Tensor, ranked: Tensor) -> Tensor:
    """The conformal p-values of scores, among the sorted scores of training rows."""
    as_high = len(ranked) - torch.searchsorted(ranked, score - 1e-9)
    return (as_high + 1).to(score) / (len(ranked) + 1)


def as_shares(terms: Tensor) -> Tensor:
    """The positive terms along the last dimension, scaled to sum to one."""
    terms = terms.clamp(min=0)
    return terms / terms.sum(-1, keepdim=True).clamp(min=1e-300)


def _nearest(z: Tensor, rows: Tensor, most: int, hidden: Tensor | None) -> Tensor:
    """The indices of the rows nearest to each point in its known features, but for the hidden.

    One row that equals the point is skipped too, so that a training row cannot vouch for itself.
    """
    distance = (~z.isnan()).to(z) @ rows.square().T - 2 * z.nan_to_num() @ rows.T
    if hidden is not None:
        distance.masked_fill_(hidden, torch.finfo(z.dtype).max)
    count = min(most, max(1, len(rows) // 4))
    index = distance.topk(min(count + 1, len(rows)), largest=False).indices
    is_itself = ((rows[index[:, 0]] - z).nan_to_num().abs() < 1e-6).all(1, keepdim=True)
    return index[:, -count:].where(is_itself, index[:, :count])


def _completed(z: Tensor, groups: Tensor) -> Tensor:
    """Each gap takes a neighbour's value, since a mean could lie where no row does.

    The very nearest give last, or the rows would end up closer together than fresh ones are. Later
    sweeps find truer neighbours, because the gaps of those are filled by then.
    """
    rows = z.nan_to_num()
    for own in z.isnan().any(1).nonzero()[:, 0].split(_CHUNK) * _SWEEPS:
        near = z[_nearest(z[own], rows, _NEIGHBOURS, groups[own, None] == groups)]
        near = near.roll(-_SPARED, 1)
        donated = near.gather(1, near.isnan().byte().argmin(1, keepdim=True))[:, 0]
        rows[own] = z[own].where(~z[own].isnan(), donated.nan_to_num())
    return rows


def _bent(z: Tensor) -> Tensor:
    return bend_tails(z, _BEND)


def _scaled(views: Tensor, usual: Tensor) -> Tensor:
    """Logarithms of views that are 0 at the usual ones' median, and 1 at their ninth decile."""
    floor = 0.05 * usual.mean(0) + 1e-9
    middle, high = (usual + floor).log().quantile(usual.new_tensor([0.5, 0.9]), 0)
    return ((views + floor).log() - middle) / (high - middle).clamp(min=0.05)


def _soft_maximum(scaled: Tensor) -> Tensor:
    return ((2 * scaled).logsumexp(1) - math.log(scaled.shape[1])) / 2

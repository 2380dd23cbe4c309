"""How odd a row is among its nearest training rows, and how rare that is."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from lit_pso.core.precision import full_precision
from lit_pso.core.tensors import register_optional, thinned

_MOST_ROWS, _MOST_CELLS, _CHUNK = 16_384, 4_000_000, 512
_NEIGHBOURS, _NEAREST, _DOF = 50, 5, 8
_LOCAL_RIDGE, _GLOBAL_RIDGE = 0.02, 0.01


class Oddness(NamedTuple):
    """(N,) scores, higher for odder rows; their p-values; and each feature's (N, d) share."""

    score: Tensor
    p_value: Tensor
    shares: Tensor


class NeighbourDetector(nn.Module):
    """The soft maximum of three views of a row, each scaled by its spread over the training rows.

    On the asinh of standardised features, they are a Student-t density fitted to the row's 50
    nearest neighbours, which sees it leave a thin sheet; its distance to the nearest five; and its
    Mahalanobis distance from all rows, which sees a small cluster of outliers. Each training row
    is scored with itself left out, and a p-value is the share of those scores that are as high.

    Attributes:
        rows: The training rows that are kept, as features.

    Example:
        >>> detector = NeighbourDetector()
        >>> detector.fit(torch.randn(99, 2).double(), torch.ones(2))
        >>> detector(torch.tensor([[0.0, 9.0]])).p_value.tolist()
        [0.01]
    """

    units: Tensor
    rows: Tensor
    whitening: Tensor
    spacing: Tensor
    spreads: Tensor
    scores: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("units", "rows", "whitening", "spacing", "spreads", "scores"):
            register_optional(self, name)

    @full_precision
    def fit(self, x: Tensor, widths: Tensor) -> None:
        """Keep (N, d) rows, NaN where unknown. A column of so many `widths` counts as one."""
        x = thinned(x, min(_MOST_ROWS, _MOST_CELLS // x.shape[1])).to(self.units)
        mean = x.nanmean(0).nan_to_num()
        std = (x - mean).square().nanmean(0).sqrt().nan_to_num()
        std = std.where(std > 1e-9 * mean.abs(), 1e-3 * mean.abs().where(mean != 0, 1))
        self.units = torch.stack([mean, std * widths.to(std).sqrt()])
        self.rows = (z := self._bent(x)).nan_to_num()
        own = torch.arange(len(z), device=z.device).split(_CHUNK)
        found = [self._neighbours(z[rows], rows) for rows in own]
        self.rows = torch.cat([filled for filled, _ in found])
        near = [(filled[:, None] - self.rows[index[:, :10]]).norm(dim=2) for filled, index in found]
        self.spacing = torch.cat(near).mean(1).median()[None]
        values, vectors = torch.linalg.eigh(torch.atleast_2d(self.rows.T.cov()))
        self.whitening = vectors / (values.clamp(min=0) + _GLOBAL_RIDGE).sqrt()

        views = torch.cat([self._views(*each)[0] for each in found])
        views[:, 2] /= (1 - views[:, 2].square() / len(z)).clamp(min=0.01).sqrt()  # Left out.
        floor = 0.05 * views.mean(0) + 1e-9
        middle, high = (views + floor).log().quantile(views.new_tensor([0.5, 0.9]), 0)
        self.spreads = torch.stack([floor, middle, (high - middle).clamp(min=0.05)])
        self.scores = self._combined(views).sort().values

    @full_precision
    def forward(self, x: Tensor) -> Oddness:
        found = (self._views(*self._neighbours(z)) for z in self._bent(x).split(_CHUNK))
        views, parts = map(torch.cat, zip(*found, strict=True))
        score, parts = self._combined(views), parts.clamp(min=0).where(~x.isnan(), 0)
        as_high = len(self.scores) - torch.searchsorted(self.scores, score - 1e-9)
        shares = parts / parts.sum(1, keepdim=True).clamp(min=1e-300)
        return Oddness(score, (as_high + 1).to(score) / (len(self.scores) + 1), shares)

    def _bent(self, x: Tensor) -> Tensor:
        return ((x.to(self.units) - self.units[0]) / self.units[1]).asinh()

    def _neighbours(self, z: Tensor, own: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Rows with their gaps filled from their neighbours in the other cells; and those."""
        known = ~z.isnan()
        distance = known.to(z) @ self.rows.square().T - 2 * z.nan_to_num() @ self.rows.T
        if own is not None:
            distance.scatter_(1, own[:, None], torch.inf)
        count = max(1, min(_NEIGHBOURS, len(self.rows) // 4))
        index = distance.topk(count, largest=False).indices
        return z.where(known, self.rows[index[:, : 2 * _NEAREST]].mean(1)), index

    def _views(self, z: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        """The (N, 3) views, and each feature's term in the local and the global distance."""
        near, (count, d) = self.rows[index], (index.shape[1], z.shape[1])
        centred, error = near - near.mean(1, keepdim=True), z - near.mean(1)
        ridge = _LOCAL_RIDGE * (centred.square().mean((1, 2)) + self.spacing.square() / d) + 1e-4
        # Woodbury's identity keeps the work linear in the number of features.
        gram = centred @ centred.mT / (count * ridge[:, None, None])
        root = torch.linalg.cholesky(gram + torch.eye(count, device=z.device))
        along = centred.mT @ torch.cholesky_solve(centred @ error[..., None], root)
        local = error * (error - along[..., 0] / (count * ridge[:, None])) / ridge[:, None]
        log_volume = d * ridge.log() / 2 + root.diagonal(dim1=1, dim2=2).log().sum(1)
        surprise = (_DOF + d) / 2 * (local.sum(1).clamp(min=0) / _DOF).log1p() + log_volume
        white = (offset := z - self.rows.mean(0)) @ self.whitening
        nearest = (near[:, :_NEAREST] - z[:, None]).norm(dim=2).mean(1)
        views = torch.stack([(surprise / d).exp(), nearest, white.norm(dim=1)], 1)
        return views, local + offset * (white @ self.whitening.T)

    def _combined(self, views: Tensor) -> Tensor:
        floor, middle, spread = self.spreads
        return (2 * ((views + floor).log() - middle) / spread).logsumexp(1) / 2

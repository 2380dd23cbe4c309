"""The outlier score of released checkpoints, whose detector holds a `whitening`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lit_pso.core.bending import Bend
from lit_pso.core.precision import full_precision
from lit_pso.core.tensors import register_optional
from lit_pso.pso.starts.outliers import Oddness, as_shares, local_student, share_as_high


class ReleasedDetector(nn.Module):
    """A local Student-t density, a neighbours' and a Mahalanobis distance. It is never fitted."""

    units: Tensor
    rows: Tensor
    whitening: Tensor
    spacing: Tensor
    spreads: Tensor
    scores: Tensor

    def __init__(self, labels: Sequence[int]) -> None:
        super().__init__()
        self.labels = list(labels)
        for name in ("units", "rows", "whitening", "spacing", "spreads", "scores"):
            register_optional(self, name)

    @full_precision
    def forward(self, x: Tensor) -> Oddness:
        columns = zip(self.labels, x.to(self.units).split(1, 1), strict=True)
        parts = [c == torch.arange(n, device=x.device) if n else c for n, c in columns]
        owners = torch.repeat_interleave(torch.tensor(self.labels, device=x.device).clamp(min=1))
        features = torch.cat(parts, 1).to(self.units).masked_fill(x.isnan()[:, owners], math.nan)
        z = Bend(*self.units)(features)
        views, terms = map(torch.cat, zip(*map(self._views, z.split(512)), strict=True))
        floor, middle, spread = self.spreads
        score = (2 * ((views + floor).log() - middle) / spread).logsumexp(1) / 2
        shares = z.new_zeros(x.shape).index_add(1, owners, as_shares(terms.where(~z.isnan(), 0)))
        return Oddness(score, share_as_high(score, self.scores), shares)

    def _views(self, z: Tensor) -> tuple[Tensor, Tensor]:
        known = ~z.isnan()
        distance = known.to(z) @ self.rows.square().T - 2 * z.nan_to_num() @ self.rows.T
        near = self.rows[distance.topk(max(1, min(50, len(self.rows) // 4)), largest=False).indices]
        z = z.where(known, near[:, :10].mean(1))
        surprise, terms = local_student(z, near, self.spacing)
        white = (offset := z - self.rows.mean(0)) @ self.whitening
        nearest = (near[:, :5] - z[:, None]).norm(dim=2).mean(1)
        views = torch.stack([surprise, nearest, white.norm(dim=1)], 1)
        return views, terms + offset * (white @ self.whitening.T)

"""An invertible map that brings a column's far values near its other ones."""

import math

import torch
from torch import Tensor, nn

from lit_pso.core.ranges import blunted
from lit_pso.core.tensors import register_optional

_GAP = 6  # The gap before far values, in ranges of the values below it.
# In standard deviations of the inliers: the room around values, and what is left of the gap. That
# is little, so that a density which is smooth after the map puts little mass there.
_ROOM, _LEFT = 2, 0.1
_APART = 3  # Up to so many far values on a side each keep the space around them.
_KNOTS = 2 + 4 * _APART


def inlier_range(x: Tensor) -> Tensor:
    """The (2, d) least and greatest values before a wide gap; infinite on a side that has none.

    A heavy tail has no such gap: the longer the tail before one, the wider it must be.

    Example:
        >>> inlier_range(torch.tensor([[1.0], [2.0], [4.0], [-700.0]])).flatten().tolist()
        [1.0, inf]
    """
    limits = []
    for values in map(torch.unique, x.detach().double().cpu().T):
        low, high = -_last_inlier(-values.flip(0)), _last_inlier(values)
        limits.append([low if low < high else -math.inf, high])
    return torch.tensor(limits, dtype=torch.float64, device=x.device).reshape(-1, 2).T


class Squeeze(nn.Module):
    """Shorten the gaps before far values, piecewise linearly. Without any, it is the identity.

    Attributes:
        knots: The (2, knots, features) places where the slope changes, before and after the map.

    Example:
        >>> squeeze, x = Squeeze(), torch.tensor([[-1.0], [0.0], [1.0], [9999.0]]).double()
        >>> squeeze.fit(x)
        >>> squeeze(x).flatten().round().tolist()
        [-1.0, 0.0, 1.0, 4.0]
    """

    knots: Tensor

    def __init__(self) -> None:
        super().__init__()
        register_optional(self, "knots")

    def fit(self, x: Tensor) -> None:
        """Find the far values of (N, features) rows."""
        limits, self.knots = inlier_range(x), self.knots.new_empty(0)
        if limits.isfinite().any():
            columns = zip(x.double().T, limits.T, strict=True)
            self.knots = torch.stack([_knots(c, *own) for c, own in columns], -1).to(self.knots)

    def forward(self, x: Tensor) -> Tensor:
        return _interpolate(x, *self.knots)[0] if len(self.knots) else x

    def slopes(self, x: Tensor) -> Tensor | float:
        """The map's derivative, for each row and column."""
        return _interpolate(x, *self.knots)[1] if len(self.knots) else 1.0

    def log_slopes(self, x: Tensor) -> Tensor | float:
        """The logarithm of the map's derivative, for each row and column."""
        return _interpolate(x, *self.knots)[1].log() if len(self.knots) else 0.0

    def inverse(self, z: Tensor) -> Tensor:
        """Back to the file's units."""
        return _interpolate(z, *self.knots.flip(0))[0] if len(self.knots) else z


def _last_inlier(values: Tensor) -> float:
    """The value below the first wide gap in the upper half of a column's different values."""
    rank = torch.arange(len(values) - 1, device=values.device)
    # Each gap is set against the values below it, from a low one that is not far itself.
    start = values[(rank / 10 + 0.7).long().minimum((rank - 1).clamp_min(0))]
    reach, middle = values[:-1] - start, (values[rank // 2] + values[(rank + 1) // 2]) / 2
    tail = reach / (middle - start).clamp_min(reach * 1e-12)
    wide = (values.diff() > reach * tail.clamp_min(_GAP)) & (2 * rank + 3 >= len(values))
    return float(values[:-1][wide][0]) if wide.any() else math.inf


def _knots(column: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """One column's (2, knots), which are nobody's value. Those not needed repeat the last."""
    inliers = column[(column >= low) & (column <= high)]
    unit = inliers.std(correction=0)
    first = blunted(inliers.min() - _ROOM * unit, unit)
    last = blunted(inliers.max() + _ROOM * unit, unit)
    places = [first[None], last[None]]
    for side in (column[column < low].unique(), column[column > high].unique()):
        if len(side) <= _APART:
            others = (side[:, None] - column).abs()
            margin = (others.where(others > 0, math.inf).amin(1) / 8).clamp(min=unit)
            places += [blunted(side + sign * margin, margin) for sign in (-1, 1)]
        else:
            ends, gap = side[[0, -1]], (side - inliers.mean()).abs().min()
            margin = (ends.diff() / 2).clamp(unit, gap / 4)
            places.append(blunted(torch.cat([ends, ends[:1] - margin, ends[1:] + margin]), margin))
    before = torch.cat(places).unique()
    lengths = before.diff().clamp(max=_ROOM * unit).where(before[:-1] != first, before.diff())
    lengths = lengths.where((before[:-1] != last) & (before[1:] != first), _LEFT * unit)
    after = nn.functional.pad(lengths.cumsum(0), (1, 0))
    knots = torch.stack([before, after - after[before == first] + first])
    return torch.cat([knots, knots[:, -1:].expand(2, _KNOTS - len(before))], 1)


def _interpolate(x: Tensor, before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
    """The values and the slopes of the line through the knots, whose slope is 1 beyond them."""
    slopes = (after.diff(dim=0) / before.diff(dim=0)).nan_to_num(1.0)
    slopes = torch.cat([slopes, torch.ones_like(slopes[:1])])
    z = after[0] + (x - before[0])
    slope = torch.ones_like(z)
    for start, image, own in zip(before, after, slopes, strict=True):
        z, slope = (image + own * (x - start)).where(x >= start, z), own.where(x >= start, slope)
    return z, slope

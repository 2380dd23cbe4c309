"""An invertible map that brings a column's wild cells near its other values."""

import torch
from torch import Tensor, nn

from lit_pso.core.tensors import register_optional
from lit_pso.core.wild import tame_limits

_LONGEST = 2  # What is left of a gap, in standard deviations of the values that are not wild.
_CODES = 3  # Up to so many wild values on a side each keep the space around them.
_KNOTS = 2 + 4 * _CODES


class Squeeze(nn.Module):
    """Shorten the gaps before wild cells, piecewise linearly. Without any, it is the identity.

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
        """Find the wild cells of (N, features) rows."""
        limits, self.knots = tame_limits(x), self.knots.new_empty(0)
        if limits.isfinite().any():
            columns = zip(x.double().T, limits.T, strict=True)
            self.knots = torch.stack([_knots(c, *own) for c, own in columns], -1).to(self.knots)

    def forward(self, x: Tensor) -> Tensor:
        return _interpolate(x, *self.knots)[0] if len(self.knots) else x

    def log_slopes(self, x: Tensor) -> Tensor | float:
        """The logarithm of the map's derivative, for each row and column."""
        return _interpolate(x, *self.knots)[1].log() if len(self.knots) else 0.0

    def inverse(self, z: Tensor) -> Tensor:
        """Back to the file's units."""
        return _interpolate(z, *self.knots.flip(0))[0] if len(self.knots) else z


def _knots(column: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """One column's (2, knots). Those that it does not need repeat the last."""
    tame = column[(column >= low) & (column <= high)]
    unit = tame.std(correction=0)
    first, last = tame.min() - unit, tame.max() + unit
    places = [first[None], last[None]]
    for side in (column[column < low].unique(), column[column > high].unique()):
        codes = side if len(side) <= _CODES else side[[0, -1]]
        margin = torch.maximum(unit / 2, 1e-9 * codes.abs())
        places += [codes - margin, codes + margin]
    before = torch.cat(places).unique()
    lengths = before.diff().clamp(max=_LONGEST * unit).where(before[:-1] != first, before.diff())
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

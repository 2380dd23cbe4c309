"""An invertible map from columns with bounds to the whole line."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.special import ndtr, ndtri

from lit_pso.core.tensors import nanmedian, register_optional
from lit_pso.data.schema import Schema

# A column's [low, high], of which either may be None; or None for no bounds.
Interval = Sequence[float | None] | None


def modelled_bounds(schema: Schema) -> list[Interval]:
    """The declared bounds of each place in `x` after the conditions."""
    return [column.bounds for column in schema.modelled for _ in schema.names_of(column)]


class Unbound(nn.Module):
    """Send each bound to infinity, so that any density of the result keeps within the bounds.

    Between two bounds the map is the normal quantile, which makes a uniform column Gaussian. Beside
    one it is the inverse of softplus: a logarithm near the bound, and a straight line far from it.
    A value on a bound counts as just inside. A column with no bounds stays as it is.

    Attributes:
        limits: The (4, features) low and high bounds, each column's unit, and how far inside, in
            those units, a value on a bound is put. Empty if no column has a bound.

    Example:
        >>> unbound, x = Unbound(), torch.tensor([[0.025], [0.975]]).double()
        >>> unbound.fit(x, [[0, 1]])
        >>> unbound(x).flatten().round(decimals=2).tolist()
        [-1.96, 1.96]
    """

    limits: Tensor

    def __init__(self) -> None:
        super().__init__()
        register_optional(self, "limits")

    def fit(self, x: Tensor, bounds: Sequence[Interval]) -> None:
        """Choose the units for (N, features) rows, given each column's bounds."""
        pairs = [pair or (None, None) for pair in bounds]
        x, self.limits = x.double(), self.limits.new_empty(0)
        low = x.new_tensor([-math.inf if low is None else low for low, _ in pairs])
        high = x.new_tensor([math.inf if high is None else high for _, high in pairs])
        if not (low.isfinite() | high.isfinite()).any():
            return
        gaps = torch.minimum(x - low, high - x)
        gaps = gaps.where((gaps > 0) & gaps.isfinite(), math.nan)
        unit = (high - low).where((high - low).isfinite(), nanmedian(gaps, 0).nan_to_num(1))
        edge = (gaps / unit).nan_to_num(1).amin(0).clamp_max(1 / (len(x) + 2))
        self.limits = torch.stack([low, high, unit, edge]).to(self.limits)

    def forward(self, x: Tensor) -> Tensor:
        return self._mapped(x)[0] if len(self.limits) else x

    def log_slopes(self, x: Tensor) -> Tensor | float:
        """The logarithm of the map's derivative for each row and column; -inf out of bounds."""
        if not len(self.limits):
            return 0.0
        outside = (x < self.limits[0]) | (x > self.limits[1])
        return self._mapped(x)[1].masked_fill(outside, -math.inf)

    def inverse(self, z: Tensor) -> Tensor:
        """Back to the file's units."""
        if not len(self.limits):
            return z
        low, high, unit, _ = self.limits
        z, both = z.to(low), (high - low).isfinite()
        from_low = torch.where(both, z < 0, low.isfinite())
        inward = z.where(from_low, -z)
        gap = unit * torch.where(both, ndtr(inward), inward.logaddexp(torch.zeros_like(z)))
        return torch.where(from_low, low + gap, high - gap).where(self._is_bounded, z)

    @property
    def _is_bounded(self) -> Tensor:
        return self.limits[:2].isfinite().any(0)

    def _mapped(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The values and the log-slopes, both from the gap to the nearer bound."""
        low, high, unit, edge = self.limits
        both, from_low = (high - low).isfinite(), x - low < high - x
        gap = torch.where(from_low, x - low, high - x) / unit
        gap = gap.where((gap > 0) & gap.isfinite(), edge)
        quantile, log_sigmoid = ndtri(gap.where(both, 0.5)), (-(-gap).expm1()).log()
        inward = torch.where(both, quantile, gap + log_sigmoid)
        log_slope = torch.where(both, (quantile**2 + math.log(2 * math.pi)) / 2, -log_sigmoid)
        z = inward.where(from_low, -inward).where(self._is_bounded, x)
        return z, (log_slope - unit.log()).where(self._is_bounded, 0.0)

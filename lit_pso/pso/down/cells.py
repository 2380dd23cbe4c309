"""A table's cells as normal scores: each value of a column owns a stretch of the real line."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lit_pso.core.ranges import fence
from lit_pso.core.tensors import register_optional, thinned
from lit_pso.pso.down.knots import score_knots

ALL = slice(None)
_FIT_ROWS, _NARROWEST, _FAR = 200_000, 1e-4, 1e300
_FENCE = 6, 10  # In tail lengths. Values stop well beyond the limits of valid draws.
_FOLLOWS = 0.03  # A column follows another if their difference has this share of its spread.


class Axis(NamedTuple):
    """What is known of a column before its values are seen.

    Attributes:
        atoms: The values that have a mass of their own. A category's are its indices.
        step: The grid that its other values lie on; 0 for none.
        whole: Whether those have masses too, rather than a density.
        closed: Whether draws take only the atoms.
        ordered: Whether values that are near each other are alike.
        bounds: The least and the greatest value that has any probability.
        gaps: Whether training rows have empty cells here.
        wait: Above 0 if those gaps depend on other cells. It is drawn after columns with less.
    """

    atoms: Sequence[float] = ()
    step: float = 0.0
    whole: bool = False
    closed: bool = False
    ordered: bool = True
    bounds: tuple[float, float] = -math.inf, math.inf
    gaps: bool = False
    wait: int = 0


class Cells(NamedTuple):
    """Encoded cells, each field of shape (N, columns).

    Attributes:
        known: Whether the cell holds a value.
        score: The middle of the value's stretch.
        width: The stretch's length, or a least one.
        log_factor: What turns the logarithm of that stretch's mass into the value's own.
        atom: The value's number among all columns' atoms, from 1; or 0 if it is none.
    """

    known: Tensor
    score: Tensor
    width: Tensor
    log_factor: Tensor
    atom: Tensor

    def of(self, columns: slice) -> "Cells":
        """Some of the columns."""
        return Cells(*(field[:, columns] for field in self))


class CellScores(nn.Module):
    """Each column's distribution function, followed by the normal quantile.

    A column that closely follows an earlier one, as a ride's end follows its start, is taken
    `relative` to it first. `encode` and `values` work on such relative cells.

    Attributes:
        first_atoms: For each column, and once more at the end, the number of its first atom.
        knots: The (2, columns, K) places, in steps of the grid, and scores of the map.
        extent: The (2, 2, columns) least and greatest values to give, as they are and relative.
        leader: For each column, the one that it follows, or itself.
        lag: The usual difference from it.

    Example:
        >>> scores = CellScores([Axis(atoms=[0, 1], closed=True)])
        >>> scores.fit(torch.tensor([[0.0]] * 90 + [[1.0]] * 10).double())
        >>> scores.values(torch.tensor([[1.2], [1.4]])).flatten().tolist()
        [0.0, 1.0]
    """

    knots: Tensor
    extent: Tensor
    leader: Tensor
    lag: Tensor
    atoms: Tensor
    settings: Tensor

    def __init__(self, axes: Sequence[Axis]) -> None:
        super().__init__()
        self.axes, d = list(axes), len(axes)
        self.first_atoms = list(itertools.accumulate((len(a.atoms) for a in axes), initial=1))
        most = max(len(axis.atoms) for axis in axes)
        atoms = [[-_FAR, *sorted(a.atoms), *[_FAR] * (most + 1 - len(a.atoms))] for a in axes]
        each = zip(axes, self.first_atoms, strict=False)
        settings = [
            [a.step, a.whole, a.closed, len(a.atoms), first, *a.bounds] for a, first in each
        ]
        for name, rows in ("atoms", atoms), ("settings", settings):
            self.register_buffer(name, torch.tensor(rows, dtype=torch.float64), persistent=False)
        register_optional(self, "knots")
        self.register_buffer("extent", torch.zeros(2, 2, d, dtype=torch.float64))
        self.register_buffer("leader", torch.arange(d))
        self.register_buffer("lag", torch.zeros(d, dtype=torch.float64))

    def fit(self, x: Tensor) -> None:
        """Choose the map for (N, columns) cells, with NaN for empty ones."""
        self._pair(x := thinned(x, _FIT_ROWS).to(self.lag))
        relative = self.relative(x)
        fences = map(_fences, self.axes, relative.T.numpy(force=True))
        self.extent[1] = self.extent.new_tensor(list(fences)).T
        self.extent[0] = self.settings[:, -2:].T  # A follower goes wherever its leader does.
        nearest, matched = self._nearest_atom(relative.nan_to_num(), ALL)[1:]
        columns = (part.T.numpy(force=True) for part in (relative, nearest, matched))
        found = [_column_knots(*column) for column in zip(self.axes, *columns, strict=True)]
        most = max(len(places) for places, _ in found)
        padded = [[_continued(line, most) for line in pair] for pair in found]
        self.knots = torch.tensor(np.array(padded)).transpose(0, 1).contiguous().to(self.knots)

    def relative(self, x: Tensor) -> Tensor:
        """A follower less its leader. Where only the follower is known, it stands in for both."""
        follows = self.leader != torch.arange(len(self.leader), device=x.device)
        stand_in = self._at_leaders((x - self.lag).where(follows, math.nan))
        return (x - x[:, self.leader]).where(follows, x.where(~x.isnan(), stand_in))

    def absolute(self, relative: Tensor, x: Tensor) -> Tensor:
        """The cells `x`, with the empty ones filled from relative ones."""
        follows = self.leader != torch.arange(len(self.leader), device=x.device)
        from_follower = self._at_leaders((x - relative).where(follows, math.nan))
        leaders = x.where(~x.isnan(), from_follower.where(~from_follower.isnan(), relative))
        filled = (leaders[:, self.leader] + relative).where(follows, leaders)
        return x.where(~x.isnan(), filled)

    def encode(self, x: Tensor, columns: slice = ALL) -> Cells:
        """Relative (N, columns) cells as stretches, differentiably where there is a density."""
        step, whole, _, count, first, low, high = self.settings[columns].T
        known, x = ~x.isnan(), x.double().nan_to_num(0, _FAR / 2, -_FAR / 2)
        unit, gridded = step.where(step > 0, 1), step > 0
        index, nearest, matched = self._nearest_atom(x, columns)
        on_grid = (nearest / unit - (nearest / unit).round()).abs() < 1e-3
        place = x.where(~matched, nearest) / unit
        beside = gridded & on_grid & (place.round() == (nearest / unit).round())
        place = place.where(~(gridded & (count + whole > 0) & (matched | ~beside)), place.round())
        half = 0.5 * (gridded & ~beside & ~matched)
        places, scores = self.knots[0, columns], self.knots[1, columns]
        start, slope = _interpolated(place - half, places, scores, right=False)
        end, _ = _interpolated(place + half, places, scores, right=True)
        width = (end - start).clamp_min(_NARROWEST)
        true = torch.where(matched | (half > 0), end - start, slope)
        true = true / unit.where(~matched & (whole == 0), 1)
        log_factor = (true.clamp_min(1e-300) / width).log()
        log_factor = log_factor.masked_fill(matched & gridded & ~on_grid, -100)
        log_factor = log_factor.masked_fill((x < low) | (x > high), -math.inf)
        atom = (first.long() + index - 1) * (matched & known)
        return Cells(known, ((start + end) / 2).clamp(-30, 30), width, log_factor, atom)

    def values(self, scores: Tensor, columns: slice = ALL) -> Tensor:
        """The valid relative cells that own some (N, columns) scores."""
        step, _, closed = self.settings[columns].T[:3]
        x = _interpolated(scores.double(), self.knots[1, columns], self.knots[0, columns], False)[0]
        x = x.where(step == 0, x.round() * step).clamp(*self.extent[1, :, columns])
        _, nearest, matched = self._nearest_atom(x, columns)
        return nearest.where(matched | (closed > 0), x)

    def _nearest_atom(self, x: Tensor, columns: slice) -> tuple[Tensor, Tensor, Tensor]:
        """Its index and value, and whether the cell is that atom, to float32's precision."""
        atoms, (step, whole) = self.atoms[columns], self.settings[columns].T[:2]
        index = torch.searchsorted((atoms[:, 1:] + atoms[:, :-1]) / 2, x.detach().T.contiguous())
        nearest = atoms.gather(1, index).T
        slack = (2e-7 * nearest.abs()).minimum((step / 4).where(step > 0, math.inf))
        slack = (step / 2).where((whole > 0) & (nearest % step == 0), slack)
        return index.T, nearest, (x - nearest).abs() <= slack

    def _at_leaders(self, followers: Tensor) -> Tensor:
        """Move values from the followers' places to their leaders'. The rest are NaN."""
        zeros, known = torch.zeros_like(followers), ~followers.isnan()
        moved = zeros.index_add(1, self.leader, followers.nan_to_num())
        return moved.where(zeros.index_add(1, self.leader, known.to(zeros)) > 0, math.nan)

    def _pair(self, x: Tensor) -> None:
        """Find the followers. A column is in one pair at most."""
        free = [i for i, a in enumerate(self.axes) if not a.atoms and a.bounds == Axis().bounds]
        x = thinned(x, 1000)
        while free:
            last = free.pop()
            if others := [i for i in free if self.axes[i].step == self.axes[last].step]:
                lags = x[:, [last]] - x[:, others]
                spreads = _spread(lags).where(lags.isnan().double().mean(0) < 0.5, math.inf)
                if spreads.min() < _FOLLOWS * _spread(x[:, last]):
                    free.remove(leader := others[best := int(spreads.argmin())])
                    self.leader[last], self.lag[last] = leader, lags[:, best].nanmedian()


def _spread(x: Tensor) -> Tensor:
    return x.nanquantile(0.9, 0) - x.nanquantile(0.1, 0)


def _fences(axis: Axis, cells: np.ndarray) -> list[float]:
    """Round numbers on the column's grid, far out on both sides of its values."""
    if not len(ranked := np.sort(np.append(cells[~np.isnan(cells)], axis.atoms))):
        return [0.0, 0.0]
    ends = np.array([-fence(-ranked[::-1], *_FENCE), fence(ranked, *_FENCE)])
    ends = (ends / axis.step).round() * axis.step if axis.step else ends
    return [min([ends[0], *axis.atoms]), max([ends[1], *axis.atoms])]


def _column_knots(
    axis: Axis, cells: np.ndarray, nearest: np.ndarray, matched: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """An atom that lies off the grid gets no jump, since it would share a cell."""
    atoms, unit, known = np.sort(axis.atoms), axis.step or 1.0, ~np.isnan(cells)
    counts = np.bincount(np.searchsorted(atoms, nearest[matched & known]), minlength=len(atoms))
    rest, jumps = cells[known & ~matched] / unit, atoms / unit
    if axis.step:
        on_grid = np.abs(jumps - jumps.round()) < 1e-3
        rest, jumps, counts = rest.round(), jumps[on_grid].round(), counts[on_grid]
    return score_knots(
        rest if len(rest) or len(jumps) else np.zeros(1), jumps, counts, axis.step > 0
    )


def _continued(line: np.ndarray, count: int) -> np.ndarray:
    return np.append(line, line[-1] + (line[-1] - line[-2]) * np.arange(1, count - len(line) + 1))


def _interpolated(at: Tensor, x: Tensor, y: Tensor, right: bool) -> tuple[Tensor, Tensor]:
    """Each column's piecewise-linear function, and its slope, from the left or right of a jump."""
    after = torch.searchsorted(x, at.detach().T.contiguous(), right=right).clamp(1, x.shape[1] - 1)
    x0, x1, y0, y1 = (line.gather(1, after - back).T for line in (x, y) for back in (1, 0))
    slope = (y1 - y0) / (x1 - x0)
    return y0 + slope * (at - x0), slope

"""The knots of a column's distribution function, found from its training values."""

import math

import numpy as np
from scipy.special import ndtr, ndtri

_SPLITS, _LEAST_ROWS = 5, 3
_HEAP = 5  # A value that fewer rows share is not given a bin of its own.
_TAIL_KNOTS, _TAIL_RISE = 24, 0.7


def score_knots(
    values: np.ndarray, jumps: np.ndarray, counts: np.ndarray, gridded: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The places and normal scores of a piecewise-linear map. A jump has two knots in one place.

    Args:
        values: The training values that are at no jump.
        jumps: The sorted places that have a mass of their own.
        counts: The rows at each of them.
        gridded: Whether the values are integers, each of which stands for a cell of width one.
    """
    rows, flanks = len(values) + counts.sum(), [jumps - 0.5, jumps + 0.5] * gridded
    edges, below = _histogram(values, gridded)
    if not len(edges) and not gridded:
        edges = jumps[[0, -1]] + np.array([-1e-3, 1e-3]) * (np.ptp(jumps) or abs(jumps[0]) or 1)
        below = np.zeros(2)
    places = np.sort(np.concatenate([np.unique(np.concatenate([edges, jumps, *flanks])), jumps]))
    masses = np.diff(np.interp(places, edges, below)) if len(edges) else np.zeros(len(places) - 1)
    if gridded:
        masses[np.isin(((places[1:] + places[:-1]) / 2).round(), jumps)] = 0
    masses[np.diff(places) == 0] = counts + 0.3
    levels = np.concatenate([[0.5], masses * rows / max(masses.sum(), 1e-9) + 1e-3]).cumsum()
    scores = ndtri(levels / (levels[-1] + 0.5))
    # Beyond the rows, the score grows with the logarithm of the distance.
    steps = np.arange(1, _TAIL_KNOTS + 1)
    reach, rise = np.ptp(places) / 50 * (4.0**steps - 1), _TAIL_RISE * steps
    places = np.concatenate([places[0] - reach[::-1], places, places[-1] + reach])
    return places, np.concatenate([scores[0] - rise[::-1], scores, scores[-1] + rise])


def _histogram(values: np.ndarray, gridded: bool) -> tuple[np.ndarray, np.ndarray]:
    """Edges at even steps of the normal score, more where the density breaks, and the counts.

    Edges lie between the values, and a bin is empty or has several rows. So no rare value can be
    read from the bins, or is drawn more often than those around it.
    """
    distinct, counts = np.unique(values, return_counts=True)
    if not len(distinct):
        return distinct, distinct
    # An edge on each side of a gap, as far out as the spacing next to it.
    gaps = np.diff(distinct) if distinct[1:].size else np.array([1e-6 * abs(distinct[0]) + 1e-9])
    near = np.convolve(np.pad(gaps, 2, "edge"), np.ones(4) / 4, "valid")[: len(distinct)]
    sides = np.pad(np.diff(distinct) / 2, 1, constant_values=np.inf)
    before, after = np.minimum(sides[:-1], near), np.minimum(sides[1:], near)
    before[0], after[-1] = before[0] / 4, after[-1] / 4  # The tails take over from there.
    if gridded:
        before, after = (np.where(counts < _HEAP, side, 0.5) for side in (before, after))
        edges = np.union1d(np.ceil(distinct - before) - 0.5, np.floor(distinct + after) + 0.5)
    else:
        edges = np.union1d(distinct - before, (distinct + after)[after < sides[1:]])
    below = np.concatenate([[0], counts.cumsum()])[np.searchsorted(distinct, edges)]

    rows = len(values)
    reach = -ndtri(min(0.4, _LEAST_ROWS / rows))
    ranks = rows * ndtr(np.linspace(-reach, reach, min(48, round(rows**0.38))))
    ranks = _LEAST_ROWS * (ranks / _LEAST_ROWS).round().clip(1, rows // _LEAST_ROWS - 1)
    kept = np.union1d([0, len(edges) - 1], np.searchsorted(below, ranks.clip(0)))
    for _ in range(_SPLITS):
        segment = np.searchsorted(kept, np.arange(len(edges)), "right").clip(max=len(kept) - 1)
        first, last, own = kept[segment - 1], kept[segment], np.arange(len(edges))
        spans = (first, own), (own, last), (first, last)
        left, right, whole = (_fit(below[b] - below[a], edges[b] - edges[a]) for a, b in spans)
        parts = np.array([below - below[first], below[last] - below])
        gain = np.where(((parts > 0) & (parts < _LEAST_ROWS)).any(0), 0, left + right - whole)
        best = gain >= np.maximum.reduceat(gain, kept[:-1])[segment - 1]
        kept = np.union1d(kept, own[best & (gain > 2 + math.log(rows) / 2)])
    return edges[kept], below[kept]


def _fit(rows: np.ndarray, width: np.ndarray) -> np.ndarray:
    """The log-likelihood of a bin's rows under its own uniform density."""
    return np.asarray(rows * np.log(rows.clip(1) / width.clip(1e-300)))

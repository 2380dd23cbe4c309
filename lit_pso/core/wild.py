"""Finding wild cells: values so far from the rest of a column that they would decide its scale."""

import math
import re

import torch
from torch import Tensor

_GAP = 6  # The gap before a wild value, in ranges of the values below it.
_CODE_GAP = 3  # The same before 99, -999 and the like.
_MOST = 0.1  # The largest share of a column that is wild, unless it is a code or a few.
_CODES = 3
_BLUR = 0.1  # Values closer than this, in such ranges, are one code.
_CANDIDATES = 8


def tame_limits(x: Tensor) -> Tensor:
    """The (2, d) least and greatest values that are not wild; infinite on a side that has none.

    A heavy tail is not wild: the longer the tail before a gap, the wider that gap must be.

    Example:
        >>> tame_limits(torch.tensor([[1.0], [2.0], [4.0], [-9999.0]])).flatten().tolist()
        [1.0, inf]
    """
    limits = []
    for column in x.detach().double().cpu().T:
        values, counts = column.unique(return_counts=True)
        limits.append(
            [-_upper_limit(-values.flip(0), counts.flip(0)), _upper_limit(values, counts)]
        )
    return torch.tensor(limits, dtype=torch.float64, device=x.device).reshape(-1, 2).T


def wild_cells(x: Tensor, limits: Tensor | None = None) -> Tensor:
    """The mask of the wild cells among (N, d) rows."""
    low, high = tame_limits(x) if limits is None else limits
    return (x < low) | (x > high)


def _upper_limit(values: Tensor, counts: Tensor) -> float:
    """The value below the first wild gap, among a column's different values in order."""
    if len(values) < 3:
        return math.inf
    rank = torch.arange(len(values) - 1, device=values.device)
    # Each gap is set against the values below it, from a low one that is not wild itself.
    start = values[(rank / 10 + 0.7).long().minimum((rank - 1).clamp_min(0))]
    reach = values[:-1] - start
    gaps = (values.diff() / reach).where((reach > 0) & (2 * rank + 3 >= len(values)), 0)
    beyond = (counts.sum() - counts.cumsum(0)).tolist()
    for i in sorted(gaps.topk(min(_CANDIDATES, len(gaps))).indices.tolist()):
        if gaps[i] <= _CODE_GAP:
            continue
        # A code may have been blurred by the noise that dequantises its column.
        steps, blur = values[i + 1 :].diff(), _BLUR * float(reach[i])
        coded = (steps > blur).sum() < _CODES and steps[steps <= blur].sum() <= _CODES * blur
        if coded and re.fullmatch(r"-?9{2,}[0-9]?", f"{values[i + 1].trunc():.0f}"):
            return float(values[i])
        few = beyond[i] <= max(1, _MOST * int(counts.sum()))
        is_common_code = coded and abs(values[i + 1]) > blur and i >= 10
        middle = (values[i // 2] + values[(i + 1) // 2]) / 2
        tail = reach[i] / (middle - start[i]).clamp_min(reach[i] * 1e-12)
        if gaps[i] > tail.clamp_min(_GAP) and (few or is_common_code):
            return float(values[i])
    return math.inf

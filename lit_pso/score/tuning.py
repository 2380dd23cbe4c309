"""Choosing among estimates by their score-matching loss on held-out samples."""

from collections.abc import Iterator

import torch
from torch import Tensor

_FOLDS = 5
_ROUNDING = 1e-9
_ENOUGH_HELD_OUT = 4000
_CAUTION, _PROOF = 1.5, 3  # Standard errors: to rank a gain, and to believe that there is any.


def folds(samples: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield training and held-out rows for five folds, or for fewer if the folds are large."""
    parts, held_out = samples.tensor_split(min(_FOLDS, samples.shape[-2]), -2), 0
    for index, part in enumerate(parts):
        yield torch.cat(parts[:index] + parts[index + 1 :], -2), part
        if (held_out := held_out + part.shape[-2]) >= _ENOUGH_HELD_OUT:
            return


def choose(losses: Tensor, count: int) -> Tensor:
    """Return the (..., count) best candidates, from (candidates, ..., N) losses of held-out rows.

    The best are those whose gain over the first is surest. The lowest mean alone would often be a
    lucky draw of a rough estimate, whose loss varies most. If no gain is sure, all are the first.
    """
    excess = losses - losses[:1]
    mean, error = excess.mean(-1), excess.std(-1) / excess.shape[-1] ** 0.5
    bounds = (mean + _CAUTION * error).nan_to_num(torch.inf).movedim(0, -1)
    bounds, best = bounds.topk(count, largest=False)
    proven = (mean + _PROOF * error < -_ROUNDING).any(0)
    return best.where(proven[..., None] & (bounds < -_ROUNDING), 0)

"""Choosing among estimates by their score-matching loss on held-out samples."""

from collections.abc import Iterator

import torch
from torch import Tensor

_FOLDS = 5
_ENOUGH_HELD_OUT = 4000
_CAUTION = 1.5  # In standard errors.


def folds(samples: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield training and held-out rows for five folds, or for fewer if the folds are large."""
    parts, held_out = samples.tensor_split(min(_FOLDS, samples.shape[-2]), -2), 0
    for index, part in enumerate(parts):
        yield torch.cat(parts[:index] + parts[index + 1 :], -2), part
        if (held_out := held_out + part.shape[-2]) >= _ENOUGH_HELD_OUT:
            return


def choose(losses: Tensor) -> Tensor:
    """Return the index of the best candidate, from (candidates, ..., N) losses of held-out rows.

    The best is the one whose gain over the first is surest. The lowest mean alone would often be
    a lucky draw of a rough estimate, whose loss varies most.
    """
    gains = losses - losses[:1]
    bound = gains.mean(-1) + _CAUTION * gains.std(-1) / gains.shape[-1] ** 0.5
    return bound.nan_to_num(torch.inf).argmin(0)

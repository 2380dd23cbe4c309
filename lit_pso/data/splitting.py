"""Splitting rows into training, validation and test rows."""

import zlib

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lit_pso.data.batch import Batch
from lit_pso.seeding import generator


def row_hashes(rows: Batch) -> np.ndarray:
    """One number for each row, equal for identical rows."""
    if rows.x.ndim == 4:
        return np.array([zlib.crc32(image) for image in rows.x.contiguous().numpy()])
    parts = [part.reshape(len(rows), -1) + 0.0 for part in (rows.x, rows.y) if part is not None]
    frame = pd.DataFrame(torch.cat(parts, 1).numpy(), copy=False)
    return pd.util.hash_pandas_object(frame, index=False).to_numpy()


def split_rows(hashes: np.ndarray, val: float, test: float, seed: int) -> dict[str, Tensor]:
    """The row indices of each split, in random order. Identical rows stay on one side.

    Test rows come from one end of the order and validation rows from the other, so neither
    depends on the other's fraction.

    Example:
        >>> [len(rows) for rows in split_rows(np.arange(20), 0.1, 0.2, seed=0).values()]
        [14, 2, 4]
    """
    _, group, sizes = map(torch.tensor, np.unique(hashes, return_inverse=True, return_counts=True))
    order = torch.randperm(len(sizes), generator=generator(seed, "split"))
    middle = torch.empty(len(sizes), dtype=torch.float64)
    middle[order] = (sizes[order].cumsum(0).double() - sizes[order] / 2) / len(hashes)
    rows = torch.randperm(len(hashes), generator=generator(seed, "order"))
    place = middle[group[rows]]
    in_test, in_val = place < test, place > 1 - val
    return {"train": rows[~in_test & ~in_val], "val": rows[in_val], "test": rows[in_test]}


def split_together(
    samples: list[np.ndarray], val: float, test: float, seed: int
) -> list[dict[str, Tensor]]:
    """Split each of two samples by its hashes. A row that is in both goes to the same split."""
    small, large = sorted(samples, key=len)
    first = split_rows(small, val, test, seed)
    own = np.flatnonzero(~np.isin(large, small))
    second = {}
    for name, rows in split_rows(large[own], val, test, seed).items():
        twins = np.flatnonzero(np.isin(large, small[first[name].numpy()]))
        both = torch.from_numpy(np.concatenate([own[rows.numpy()], twins]))
        second[name] = both[torch.randperm(len(both), generator=generator(seed, "order", name))]
    return [first, second] if small is samples[0] else [second, first]

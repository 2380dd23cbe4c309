"""Splitting rows into training, validation and test rows."""

import zlib

import numpy as np
import pandas as pd
import torch
from scipy.sparse import coo_array, csgraph
from torch import Tensor

from lit_pso.core.errors import UserError
from lit_pso.core.seeding import generator
from lit_pso.data.batch import Batch

_CHANCE = 0.05  # Rows are copies if fewer matches than this are to be expected by chance.
_JUDGED_COLUMNS = 64


def row_hashes(rows: Batch) -> np.ndarray:
    """One number for each row, equal for identical rows."""
    if rows.x.ndim == 4:
        return np.array([zlib.crc32(image) for image in rows.x.contiguous().numpy()])
    return _hashed(_cells(rows))


def record_keys(rows: Batch, hashes: np.ndarray) -> np.ndarray:
    """The rows' hashes, made to differ among rows that are equal by chance rather than copied.

    A copy in the test split would reward remembering. But if all rows of a common value stayed on
    one side, the other would never see that value.

    Example:
        >>> dice, twice = Batch(torch.randint(6, (500, 1))), Batch(torch.randn(250, 3).tile(2, 1))
        >>> [len(set(record_keys(rows, row_hashes(rows)))) for rows in (dice, twice)]
        [500, 250]
    """
    _, first, group, sizes = np.unique(hashes, True, True, True)
    if rows.x.ndim == 4 or sizes.max() == 1:
        return hashes
    few = sizes <= min(max(3, len(rows) / 100), max(10, 3 * np.median(sizes)))
    copied = few & (_chance_matches(_cells(rows[torch.from_numpy(first)])) < _CHANCE)
    earlier = pd.Series(group).groupby(group).cumcount().to_numpy(np.uint64)
    return hashes + np.where(copied[group], 0, earlier) * np.uint64(0x9E3779B97F4A7C15)


def group_keys(records: np.ndarray, subjects: np.ndarray | None) -> np.ndarray:
    """Keys that are equal for the rows of one subject, and for subjects who share a record.

    A subject of 0 is nobody.

    Example:
        >>> group_keys(np.array([11, 12, 12, 13, 14]), np.array([1, 1, 2, 3, 0])).tolist()
        [1, 1, 1, 3, 14]
    """
    if subjects is None:
        return records
    own = np.where(subjects == 0, records, subjects)
    ends, nodes = pd.factorize(np.concatenate([own, records]))
    links = coo_array((np.ones(len(own)), np.split(ends, 2)), shape=(len(nodes), len(nodes)))
    component = csgraph.connected_components(links, directed=False)[1][ends[: len(own)]]
    return pd.Series(own).groupby(component).transform("min").to_numpy()


def as_groups(keys: np.ndarray) -> Tensor | None:
    """Keys as a batch's `group`."""
    return None if pd.Index(keys).is_unique else torch.tensor(keys.astype(np.int64))


def _chance_matches(distinct: np.ndarray) -> np.ndarray:
    """For each of some different rows, how many others might have equalled it by chance.

    The columns are dealt into two halves. If a of the n rows match it in one half and b in the
    other, about a b / n would match in both. A column with no ties is judged by its digits instead:
    its smallest gap, over its typical one.
    """
    codes, by_digits = {}, 1.0
    for column in distinct.T:
        code, values = pd.factorize(column)
        codes[zlib.crc32(code)] = code  # A column that only repeats another is no evidence.
        if len(values) == len(distinct) > 1:
            gaps = np.diff(np.sort(values))
            by_digits *= gaps.min() / np.median(gaps)
    finest = sorted(codes.values(), key=np.max, reverse=True)[:_JUDGED_COLUMNS]
    matches = np.full(len(distinct), 1 / len(distinct))
    for half in (finest[::2], finest[1::2]):
        keys = _hashed(np.column_stack([np.zeros(len(distinct)), *half]))
        _, group, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        matches *= sizes[group]
    return np.minimum(matches, by_digits)


def _cells(rows: Batch) -> np.ndarray:
    parts = [part.reshape(len(rows), -1) + 0.0 for part in (rows.x, rows.y) if part is not None]
    return torch.cat(parts, 1).numpy()


def _hashed(cells: np.ndarray) -> np.ndarray:
    return pd.util.hash_pandas_object(pd.DataFrame(cells, copy=False), index=False).to_numpy()


def split_rows(
    hashes: np.ndarray, val: float, test: float, seed: int, subjects: bool = False
) -> dict[str, Tensor]:
    """The row indices of each split, in random order. Rows of one hash stay on one side.

    Test rows come from one end of the order and validation rows from the other, so neither
    depends on the other's fraction. If the hashes are `subjects`, which may be few and large, each
    split gets one at least.

    Example:
        >>> [len(rows) for rows in split_rows(np.arange(20), 0.1, 0.2, seed=0).values()]
        [14, 2, 4]
    """
    _, group, sizes = map(torch.tensor, np.unique(hashes, return_inverse=True, return_counts=True))
    order = torch.randperm(len(sizes), generator=generator(seed, "split"))
    middle = torch.empty(len(sizes), dtype=torch.float64)
    middle[order] = (sizes[order].cumsum(0).double() - sizes[order] / 2) / len(hashes)
    if subjects:
        if len(sizes) < (needed := 1 + (val > 0) + (test > 0)):
            raise UserError(
                f"There are {len(sizes)} groups, and a split needs {needed}. Name a column with "
                "more values in --data.group, or pass --data.val_path and --data.test_path."
            )
        others = order[order != sizes.argmax()]  # The largest one trains.
        middle[sizes.argmax()] = (1 + test - val) / 2
        middle[others[: int(test > 0)]], middle[others.flip(0)[: int(val > 0)]] = 0, 1
    rows = torch.randperm(len(hashes), generator=generator(seed, "order"))
    place = middle[group[rows]]
    in_test, in_val = place < test, place > 1 - val
    return {"train": rows[~in_test & ~in_val], "val": rows[in_val], "test": rows[in_test]}


def split_together(
    samples: list[np.ndarray], val: float, test: float, seed: int, subjects: bool = False
) -> list[dict[str, Tensor]]:
    """Split each of two samples by its hashes. A hash that is in both goes to the same split."""
    small, large = sorted(samples, key=len)
    first = split_rows(small, val, test, seed, subjects)
    own = np.flatnonzero(~np.isin(large, small))
    second = {}
    apart = subjects and len(own) == len(large)
    for name, rows in split_rows(large[own], val, test, seed, apart).items():
        twins = np.flatnonzero(np.isin(large, small[first[name].numpy()]))
        both = torch.from_numpy(np.concatenate([own[rows.numpy()], twins]))
        second[name] = both[torch.randperm(len(both), generator=generator(seed, "order", name))]
    return [first, second] if small is samples[0] else [second, first]


def without(shares: dict[str, Tensor], usable: Tensor) -> dict[str, Tensor]:
    """The splits with only the usable rows, but for the test split, which nothing may flatter."""
    return {name: rows if name == "test" else rows[usable[rows]] for name, rows in shares.items()}

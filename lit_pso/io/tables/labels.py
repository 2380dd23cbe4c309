"""The values of a category: which spellings are one label, and finding them again."""

import logging
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd

from lit_pso.core.errors import UserError
from lit_pso.io.tables.layout import MISSING
from lit_pso.io.tables.numbers import is_number
from lit_pso.io.tables.reading import TEXT

MAX_CATEGORIES = 500

log = logging.getLogger(__name__)


def find_categories(
    cells: pd.Series, words: bool, exact: bool, where: str, remedy: str
) -> list[str]:
    """A column's distinct values, each as it is most often written. An identifier is refused.

    Args:
        cells: The column.
        words: Whether it is text. Among numbers, 1.0 is 1, and NA is an empty cell.
        exact: Keep apart the labels that differ only in case, or in a closing full stop.
        where: The column's file and name, for messages.
        remedy: What to do about an identifier.
    """
    written: dict[str, str] = {}
    for label in cells.astype(TEXT).fillna("").value_counts().index[: 10 * MAX_CATEGORIES]:
        label = label if words else "" if label.lower() in MISSING else _whole(label)
        written.setdefault(_look(label), label)
    spellings: dict[str, list[str]] = {}
    for label in filter(None, written.values()):
        spellings.setdefault(label if exact else caseless(label), []).append(label)
    groups = list(spellings.values())
    if len(groups) == 1:  # Case is all that the column says, as with the genotypes AA, Aa and aa.
        groups = [[label] for label in groups[0]]
    values = sorted(group[0] for group in groups)
    if len(values) > min(MAX_CATEGORIES, max(2, len(cells) / 2)):
        raise UserError(
            f"{where} has {cells.nunique():,} different values in {len(cells):,} rows, such as "
            f"{values[0]!r}, so it looks like an identifier or a measurement, not a category. "
            + remedy
        )
    if alike := [group for group in groups if group[1:]]:
        log.info(
            f"{where}: {', '.join(map(repr, alike[0][:4]))} are one label. To keep such spellings "
            "apart, name the column in --data.categorical."
        )
    if gaps := [value for value in values if value.lower() in set(MISSING) - {"none"}]:
        log.warning(
            f"{where}: {gaps[0]!r} counts as a value of its own. If it stands for an empty cell, "
            f"pass --data.na_values '[\"{gaps[0]}\"]' --data.missing drop."
        )
    plain = all(is_number(value) and "," not in value for value in values)
    return sorted(values, key=float) if plain else values


def category_indices(cells: pd.Series, categories: Sequence[str]) -> np.ndarray:
    """Each cell's category, or NaN. A looser spelling counts where it fits only one."""
    codes, labels = pd.factorize(cells.astype(TEXT).fillna(""))
    indices = np.full(len(labels), np.nan)
    for key in (_loosely, caseless, _look):
        keys = pd.Series(range(len(categories)), list(map(key, categories)))
        found = keys[~keys.index.duplicated(False)].reindex(list(map(key, labels))).to_numpy()
        indices = np.where(np.isnan(found), indices, found)
    return indices[codes]


def caseless(label: str) -> str:
    """Equal for the spellings of one label, such as yes, Yes and YES."""
    return _look(label).casefold().rstrip(".") or label


def _whole(label: str) -> str:
    return re.sub(r"\.0+$|,0{1,2}$", "", label)


def _look(label: str) -> str:
    """Equal for spellings that differ only in spacing, width or how an accent is encoded."""
    wide = "[\uff00-\uffef]+"
    narrow = re.sub(wide, lambda run: unicodedata.normalize("NFKC", run[0]), label)
    return " ".join(unicodedata.normalize("NFC", narrow).split())


def _loosely(label: str) -> str:
    """Equal also for what two programs write differently: 1.0, 02139, a date with its midnight."""
    plain = caseless(unicodedata.normalize("NFKC", label).removeprefix("'"))
    return re.sub(r"^0+(?=\d+$)", "", _whole(plain.removesuffix(" 00:00:00")))

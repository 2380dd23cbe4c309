"""The values of a category: which spellings are one label, and finding them again."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from lit_pso.core.errors import UserError
from lit_pso.io.tables.layout import MISSING, is_number
from lit_pso.io.tables.reading import TEXT

MAX_CATEGORIES = 500

log = logging.getLogger(__name__)


def find_categories(cells: pd.Series, words: bool, where: str, remedy: str) -> list[str]:
    """A column's distinct values, each as it is most often written. An identifier is refused."""
    written: dict[str, str] = {}
    for label in cells.astype(TEXT).fillna("").value_counts().index[: 10 * MAX_CATEGORIES]:
        label = label if words else "" if label.lower() in MISSING else _whole(label)
        written.setdefault(_look(label), label)
    values = sorted(set(written.values()) - {""})
    if len(values) > min(MAX_CATEGORIES, max(2, len(cells) / 2)):
        raise UserError(
            f"{where} has {cells.nunique():,} different values in {len(cells):,} rows, such as "
            f"{values[0]!r}, so it looks like an identifier or a measurement, not a category. "
            + remedy
        )
    spellings = Counter(value.casefold().rstrip(".") for value in values)
    if alike := [value for value in values if spellings[value.casefold().rstrip(".")] > 1]:
        log.warning(f"{where}: {alike[:6]} count as different values.")
    if gaps := [value for value in values if value.lower() in MISSING]:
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
    for key in (_loosely, _look):
        keys = pd.Series(range(len(categories)), list(map(key, categories)))
        found = keys[~keys.index.duplicated(False)].reindex(list(map(key, labels))).to_numpy()
        indices = np.where(np.isnan(found), indices, found)
    return indices[codes]


def _whole(label: str) -> str:
    return re.sub(r"[.,]0+$", "", label)


def _look(label: str) -> str:
    """Equal for spellings that differ only in spacing, width or how an accent is encoded."""
    wide = "[\uff00-\uffef]+"
    narrow = re.sub(wide, lambda run: unicodedata.normalize("NFKC", run[0]), label)
    return " ".join(unicodedata.normalize("NFC", narrow).split())


def _loosely(label: str) -> str:
    """Equal also for what two programs write differently: TRUE, 1.0, a date with its midnight."""
    plain = unicodedata.normalize("NFKC", label).casefold().removeprefix("'")
    return _whole(_look(plain).removesuffix(" 00:00:00"))

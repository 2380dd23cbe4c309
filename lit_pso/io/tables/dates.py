"""Dates in their usual spellings, as days since 1970. One with a time zone is taken in UTC."""

import itertools
from contextlib import suppress
from datetime import datetime

import numpy as np
import pandas as pd

from lit_pso.io.tables.layout import MISSING
from lit_pso.io.tables.reading import TEXT

SECONDS = 86_400

_DAYS = (
    "%Y-%m-%d|%Y/%m/%d|%Y.%m.%d|%d.%m.%Y|%d.%m.%y|%d/%m/%Y|%m/%d/%Y|%d/%m/%y|%m/%d/%y|%d-%m-%Y|"
    "%m-%d-%Y|%d %b %Y|%d %B %Y|%d-%b-%Y|%d-%b-%y|%b %d, %Y|%B %d, %Y"
)
_TIMES = "%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p"
_CLOCKS = ["", *map("".join, itertools.product(" T", _TIMES, ("", "%z")))]
_MONTHS = "%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%B %Y", "%b-%y"
_COMPACT = "%Y%m%d"
_YEARS = range(1700, 2250)


def possible_formats(cells: pd.Series) -> list[str]:
    """The formats that read a column as dates: none, one, or two that disagree.

    Example:
        >>> possible_formats(pd.Series(["03/04/2020", "25/04/2020"]))
        ['%d/%m/%Y']
    """
    if (first := _text(cells.iloc[:200]).drop_duplicates()).str.len().max(skipna=True) is pd.NA:
        first = _text(cells).drop_duplicates()
    formats = dict.fromkeys(form for cell in first.dropna()[:3] for form in _formats_of(cell))
    if not formats:
        return []
    text = _text(cells).dropna().drop_duplicates()
    read = {form: int(_parsed(text, form).notna().sum()) for form in formats}
    best = [form for form in formats if read[form] == max(read.values())]
    days = [to_days(text, form) for form in best]
    if np.isfinite(days[0]).mean() < (1 if best[0] == _COMPACT else 0.9):
        return []
    return best[:1] if np.array_equal(days[0], days[-1], equal_nan=True) else best


def to_days(cells: pd.Series, form: str) -> np.ndarray:
    """Days since 1970, or NaN. ISO dates are read too, as a workbook or a dataframe gives them."""
    text = _text(cells)
    stamps = _parsed(text, form)
    stamps = stamps.fillna(_parsed(text.where(stamps.isna() & text.str.contains("-")), "ISO8601"))
    return ((stamps - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)).to_numpy(float)


def from_days(days: np.ndarray, form: str) -> pd.Series:
    """The dates, written in a format. NaN gives an empty cell."""
    seconds = pd.Series(days * SECONDS).round(3 if "%f" in form else 0)
    return pd.to_datetime(seconds, unit="s", utc=True, errors="coerce").dt.strftime(form)


def _text(cells: pd.Series) -> pd.Series:
    text = cells.astype(TEXT)
    text = text.str.removesuffix(".0") if cells.dtype.kind == "f" else text
    return text.mask(text.str.lower().isin(MISSING))


def _parsed(text: pd.Series, form: str) -> pd.Series:
    stamps = pd.to_datetime(text, format=form, errors="coerce", utc=True)
    return stamps.where(stamps.dt.year.isin(_YEARS)).dt.as_unit("us")


def _formats_of(cell: str) -> list[str]:
    if len(cell) < 6 or not any(map(str.isdigit, cell)):
        return []
    tried = [day + clock for day in _DAYS.split("|") for clock in _CLOCKS[: 99 * (":" in cell) + 1]]
    found = []
    for form in [_COMPACT] if cell.isdigit() and len(cell) == 8 else [*tried, *_MONTHS]:
        with suppress(ValueError):
            found += [form] * (datetime.strptime(cell, form).year in _YEARS)
    return found

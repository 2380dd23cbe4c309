"""Dates in their usual spellings, as days since 1970. One with a time zone is taken in UTC.

A format is that of `strptime`, with Q%q for a quarter. With two-digit years, it may end with the
first of the hundred years that they lie in, as in "%d/%m/%y from 1930".
"""

import itertools
import re
from contextlib import suppress
from datetime import datetime

import numpy as np
import pandas as pd

from lit_pso.io.tables.layout import MISSING
from lit_pso.io.tables.reading import TEXT

SECONDS = 86_400

_DAYS = (
    "%Y-%m-%d|%Y/%m/%d|%Y.%m.%d|%d.%m.%Y|%d.%m.%y|%d/%m/%Y|%m/%d/%Y|%d/%m/%y|%m/%d/%y|%d-%m-%Y|"
    "%m-%d-%Y|%d %b %Y|%d %B %Y|%d %b %y|%d-%b-%Y|%d-%b-%y|%b %d, %Y|%B %d, %Y"
)
_TIMES = "%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p"
_CLOCKS = ["", *map("".join, itertools.product(" T", _TIMES, ("", "%z")))]
_MONTHS = "%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%B %Y", "%b-%y"
_QUARTER = r"(?i)[12]\d{3}[ /-]?Q[1-4]|Q[1-4][ /-][12]\d{3}"
_COMPACT = "%Y%m%d"
# Outside these years, 12340815 is more likely a number, and 4711-08 a code.
_COMPACT_YEARS, _MONTH_YEARS = range(1700, 2250), range(1000, 2250)
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
# Spellings that can mean only one day, which pandas reads with no format.
_EVIDENT = (
    rf"(?i)\d{{4}}[-/.]\d\d?[-/.]\d|(?:[a-z]+,? )?(?:{_DAY}\W+{_MONTH}|{_MONTH}\W+{_DAY})\W+\d{{4}}"
)
_SPREADSHEET_ZERO = -25_569  # 30 December 1899.
_NEAR = 25 * 365


def possible_formats(cells: pd.Series, share: float = 0.9) -> list[str]:
    """The formats that read a share of a column as dates: none, one, or two that disagree.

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
    if np.isfinite(days[0]).mean() < (1 if best[0] == _COMPACT else share):
        return []
    return best[:1] if np.array_equal(days[0], days[-1], equal_nan=True) else best


def to_days(cells: pd.Series, form: str) -> np.ndarray:
    """Days since 1970, or NaN. A cell in another spelling is read if it can mean only one day.

    Example:
        >>> to_days(pd.Series(["31/12/69", "2nd Jan 1970"]), "%d/%m/%y from 1900").tolist()
        [-1.0, 1.0]
    """
    text = _text(cells)
    stamps = _parsed(text, pattern(form))
    if first := re.search(r" from (\d{4})$", form):
        centuries = -((stamps.dt.year - int(first[1])) // 100)
        for shift in centuries.dropna().unique():
            stamps = stamps.mask(centuries == shift, stamps + pd.DateOffset(years=100 * int(shift)))
    for other, fits in (("ISO8601", r"\d{4}-"), ("mixed", _EVIDENT)):
        if (unread := stamps.isna() & text.notna()).any():
            stamps = stamps.fillna(_parsed(text.where(unread & text.str.match(fits)), other))
    microseconds = stamps.dt.tz_localize(None).to_numpy().astype(np.int64)
    return np.where(stamps.isna(), np.nan, microseconds * 1e3 / (SECONDS * 1e9))


def counted_days(cells: pd.Series, near: float) -> np.ndarray:
    """A spreadsheet's serial numbers, or Unix times, if that puts them near a given day."""
    counts = pd.to_numeric(_text(cells), errors="coerce").to_numpy(float, na_value=np.nan)
    for days, least in (
        (counts + _SPREADSHEET_ZERO, 1e4),
        (counts / SECONDS, 1e8),
        (counts / SECONDS / 1e3, 1e11),
    ):
        if (fits := (counts >= least) & (np.abs(days - near) < _NEAR)).any():
            return np.where(fits, days, np.nan)
    return np.full(len(cells), np.nan)


def from_days(days: np.ndarray, form: str) -> pd.Series:
    """The dates, written in a format. NaN gives an empty cell, as does a year past 9999."""
    milliseconds = (days * SECONDS).round(3 if "%f" in form else 0) * 1e3
    stamps = pd.Series(milliseconds.round().clip(-1e15, 1e15).astype("datetime64[ms]"))
    stamps = stamps.where(stamps.dt.year.between(1, 9999))
    stamps = stamps.dt.to_period("Q") if "%q" in form else stamps.dt.tz_localize("UTC")
    return stamps.dt.strftime(pattern(form))


def year_of(day: float) -> int:
    """The year that a day since 1970 falls in."""
    return 1970 + int(np.datetime64(int(day // 1), "D").astype("datetime64[Y]").astype(int))


def around(form: str, day: float) -> str:
    """The format whose two-digit years lie within fifty of a given day."""
    return f"{form} from {year_of(day) - 50}"


def pattern(form: str) -> str:
    """A format without its first year."""
    return re.sub(r" from \d{4}$", "", form)


def _text(cells: pd.Series) -> pd.Series:
    text = cells.astype(TEXT)
    text = text.str.removesuffix(".0") if cells.dtype.kind == "f" else text
    return text.mask(text.str.lower().isin(MISSING))


def _parsed(text: pd.Series, form: str) -> pd.Series:
    if "%q" in form:  # As the quarter's first month.
        text = text.str.replace(r"(?<=[Qq])\d+", lambda q: str(3 * int(q[0]) - 2), regex=True)
        form = form.replace("%q", "%m")
    stamps = pd.to_datetime(text, format=form, errors="coerce", utc=True).dt.as_unit("us")
    return stamps.where(stamps.dt.year.isin(_COMPACT_YEARS)) if form == _COMPACT else stamps


def _formats_of(cell: str) -> list[str]:
    if len(cell) < 6 or not any(map(str.isdigit, cell)):
        return []
    if re.fullmatch(_QUARTER, cell):
        return [re.sub(r"\d", "%q", re.sub(r"\d{4}", "%Y", cell))]
    tried = [day + clock for day in _DAYS.split("|") for clock in _CLOCKS[: 99 * (":" in cell) + 1]]
    found = []
    for form in [_COMPACT] if cell.isdigit() and len(cell) == 8 else [*tried, *_MONTHS]:
        with suppress(ValueError):
            year = datetime.strptime(cell, form).year
            found += [form] * (form in tried or year in _MONTH_YEARS)
    if not found and re.match(_EVIDENT, cell):
        return ["%Y-%m-%d %H:%M:%S" if ":" in cell else "%Y-%m-%d"]
    return found

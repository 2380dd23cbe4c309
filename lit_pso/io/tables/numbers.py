"""Numbers as people write them: with grouped digits, either decimal mark, a currency or a unit."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

NUMBER = r"[+-]?(?:[0-9]+{0}?[0-9]*|{0}[0-9]+)(?:[eE][+-]?[0-9]+)?"  # Takes the decimal mark.
is_number = re.compile(NUMBER.format("[.,]")).fullmatch
CURRENCY = r"(?:[A-Z]{0,2}[$£¥\u20a0-\u20bf]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|Rs\.?|kr\.?)"

_FEW_LABELS = 20
_SPELLED = {  # By decimal mark. India groups in twos above the first thousand.
    ".": NUMBER.format(r"\.") + r"|[+-]?[1-9][0-9]{0,2}(?:,[0-9]{2,3})*,[0-9]{3}(?:\.[0-9]*)?",
    ",": NUMBER.format(",") + r"|[+-]?[1-9][0-9]{0,2}(?:\.[0-9]{3})+(?:,[0-9]*)?",
}
_READS = {mark: re.compile(pattern).fullmatch for mark, pattern in _SPELLED.items()}
_UNIT = r'(?:[%‰°℃℉"]|(?:°|sq\.? |cu\.? |fl\.? )?[^\W\d_]+[23.]?)'
_CELL = re.compile(
    rf"(?P<sign>[+-]?) ?(?P<before>{CURRENCY} ?)?"
    r"(?P<digits>[+-]?(?:[0-9]{1,3}(?:[ '][0-9]{3})+(?:[.,][0-9]+)?|"
    r"[0-9.,]*[0-9]\.?(?:[eE][+-]?[0-9]+)?))"
    rf"(?!(?:st|nd|rd|th)$)(?P<after> ?(?:{CURRENCY}|{_UNIT})?(?:/{_UNIT})?)"
    r"(?P<minus>-?)"
)
_BRACKETS = re.compile(rf"^({CURRENCY} ?)?\((.*)\)$")  # How accountants write a minus.
_PLAIN_CHARACTERS = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | str.maketrans(
    "\u2212\u2013\u2019\u00a0\u2009\u202f", "--'   "
)
_SAME_UNIT = {"usd": "$", "us$": "$", "eur": "€", "gbp": "£"}


class Parts(NamedTuple):
    """A cell's signed digits, with their points and commas, and the text on each side of them."""

    digits: str
    before: str = ""
    after: str = ""

    @property
    def unit(self) -> str:
        """Its currency or unit, whatever the case, and in the singular."""
        unit = (self.before + self.after).replace(" ", "").rstrip(".").casefold()
        return _SAME_UNIT.get(unit, unit.removesuffix("s") if len(unit) > 2 else unit)


def parts(cell: str) -> Parts | None:
    """The parts of a cell, if it is a number.

    Example:
        >>> parts("($1 234,5)")
        Parts(digits='-1234,5', before='$', after='')
    """
    cell = cell.translate(_PLAIN_CHARACTERS)
    if not (found := _CELL.fullmatch(_BRACKETS.sub(r"-\1\2", cell))):
        return None
    digits = found["sign"] + found["minus"] + re.sub("[ ']", "", found["digits"])
    readable = any(reads(digits) for reads in _READS.values())
    return Parts(digits, found["before"] or "", found["after"]) if readable else None


def are_numbers(cells: Sequence[str]) -> bool:
    """Whether half of some filled cells are numbers, bare or in one unit.

    A few labels that start with a digit, such as 4G and 5G, or 1 day and 2 weeks, are not.
    """
    others = list(itertools.filterfalse(is_number, cells))
    units = Counter(found.unit for found in map(parts, others) if found)
    bare, dressed = len(cells) - len(others) + units.pop("", 0), max(units.values(), default=0)
    if len(set(cells)) <= _FEW_LABELS and any(unit.isalpha() for unit in units):
        codes = any(re.fullmatch("[0-9]+[A-Z]+", cell) for cell in cells)
        dressed *= bare + dressed == len(cells) and not codes
    return bare + dressed >= len(cells) / 2


def digits_and_units(cells: pd.Series) -> tuple[pd.Series, pd.Series]:
    """A column's digits, empty where a cell is no number, and the units of its other cells."""
    bare = cells.str.fullmatch(NUMBER.format("[.,]")).to_numpy(bool)
    if bare.all():
        return cells, cells[:0]
    codes, others = pd.factorize(cells[~bare])
    found = [parts(cell) or Parts("") for cell in others]
    digits, units = (
        pd.Series(np.array(side, object)[codes], cells.index[~bare], cells.dtype)
        for side in ([part.digits for part in found], [part.unit for part in found])
    )
    return cells.where(bare, digits), units[units != ""]


def commonest_unit(digits: pd.Series, units: pd.Series) -> str:
    """The unit of most of a column's numbers, or a currency that only some of them show."""
    if units.empty:
        return ""
    unit = str((counts := units.value_counts()).index[0])
    most = counts.iloc[0] >= (digits != "").sum() - len(units)
    return unit if most or re.fullmatch(CURRENCY, unit.upper()) else ""


def evident_mark(digits: Iterable[str]) -> tuple[str | None, list[str]]:
    """The decimal mark that these numbers show, if any, and those that read both ways, as 1,234.

    A slip of the finger among many that read both ways shows nothing.
    """
    votes, open_ = Counter[str](), []
    for number in digits:
        marks = [mark for mark, reads in _READS.items() if reads(number)]
        if len(marks) == 1:
            votes[marks[0]] += 1
        elif marks and ("." in number or "," in number):
            open_.append(number)
    mark = max(".,", key=votes.__getitem__)
    return mark if votes[mark] > len(open_) / 20 else None, open_


def to_floats(digits: pd.Series, mark: str) -> np.ndarray:
    """Digits as floats, with NaN for those that this decimal mark does not read."""
    digits = digits.where(digits.str.fullmatch(f"(?:{_SPELLED[mark]})"))
    digits = digits.str.replace("," if mark == "." else ".", "", regex=False)
    digits = digits.str.replace(",", ".", regex=False) if mark == "," else digits
    return digits.astype("double[pyarrow]").to_numpy(np.float64, na_value=np.nan)

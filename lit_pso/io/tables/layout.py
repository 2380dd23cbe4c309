"""Finding a table in a file: its separator, header and decimal mark, and a summary below it."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterable
from statistics import mode
from typing import Any

import numpy as np
import pandas as pd

from lit_pso.core.errors import UserError
from lit_pso.io.tables.numbers import (
    CURRENCY,
    digits_and_units,
    evident_mark,
    is_number,
    parts,
    to_floats,
)

Record = tuple[int, list[str]]  # A row's number as an editor shows it, and its cells.

MISSING = ["", "na", "n/a", "nan", "null", "none", "?", "-", "."]
MISSING += ["#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"]  # A sheet's errors.
_UNIT = re.compile(
    rf"[\[(].*|[kcmµun]?([smglVAWJNK]|Pa|Hz|mol|Wh)([/^*].*|\d)?|°.?|[%-]|{CURRENCY}|"
    "deg|rad|min|h|lbs?|ft|pcs|days|years"
)
_SUMMARY = (
    r"(?i)(grand |sub)?(totals?|sum|average|avg|mean|median|overall|std)( all| ?\(.*\))?[:.]?"
)
_ALL = r"(?i)all( .*)?"
_FEW_ROWS = 50

log = logging.getLogger(__name__)


def parser(lines: Iterable[str], separator: str) -> Any:
    """A `csv.reader`. A space as separator stands for any run of spaces and tabs."""
    lines = (" ".join(line.split()) + "\n" for line in lines) if separator == " " else lines
    return csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t")


def find_separator(lines: list[str], source: str) -> str:
    """Of those that split most lines, the one that lays most numbers bare. Spaces come last."""
    first, *rest = lines = [line.rstrip("\n") for line in lines if line.strip()] or [""]
    digits = all(re.fullmatch(r"-?\d+,?\d*", line) for line in rest)
    if digits and "," not in first and "," in "".join(rest):
        raise UserError(
            f"{source} could be one column with decimal commas, or two columns under a title. "
            "Pass --data.separator ';' for the first reading, or ',' for the second."
        )
    with_units = rest and all((found := parts(line)) and found.unit for line in rest)
    if with_units and not re.search("[ ,]", first):
        return "\t"  # One column, whose cells are like 12 kg.
    merits = {}
    for separator in "\t;|, ":
        rows = [next(parser([line], separator)) for line in lines]
        below = rows[len(rows) // 2 :]
        if sum(len(row) > 1 for row in below) > 0.8 * len(below):
            numbers = sum(bool(parts(cell.strip())) for row in below for cell in row)
            merits[separator] = separator != " ", numbers, max(Counter(map(len, rows)).values())
    return max(merits, key=merits.__getitem__, default="," if "," in "".join(lines) else "\t")


def find_table(top: list[Record], header: bool | None, source: str) -> tuple[int, list[str], range]:
    """The number of a table's first row, its header if it has one, and its columns."""
    width = max(len(cells) for _, cells in top[: len(top) // 2 + 1])
    top = _uncommented(top, header) or top
    grid = np.array([(cells + [""] * width)[:width] for _, cells in top], dtype=object)
    filled, numbers = grid != "", np.vectorize(is_number, [bool])(grid)
    below, dressed = slice(len(grid) // 2, None), np.zeros_like(numbers)
    dressed[~numbers] = [bool(parts(cell)) for cell in grid[~numbers]]
    numbers |= dressed & dressed[below].any(0)  # Above bare numbers, 400 nm is a name.
    words = ~numbers & np.vectorize(lambda cell: cell.lower() not in MISSING)(grid)
    left = filled.any(0).argmax()
    numeric, usual = numbers[below].sum(0) > words[below].sum(0), mode(filled[below].sum(1))
    heading, count = words[:, numeric].any(1) & ~numbers[:, numeric].any(1), filled.sum(1)
    # A title is short, or stands above a header. Names above their units both span the table.
    above = np.append((heading & (count == usual))[1:], False) & ((count != usual) | (usual == 1))
    titles = words[:, left] & (above | (count < max(min(2, usual), usual - 1)))
    start = int((titles | [cell.startswith("# ") for cell in grid[:, left]]).argmin())
    if top[start][0] > top[0][0]:
        log.info(f"{source}: the table starts at row {top[start][0]}; above it is a title.")
    labels, named = list(grid[start, filled[start]]), numeric & filled[start]
    counting = len(labels) > 1 and labels == [str(i) for i in range(len(labels))]
    if header is None:  # Pandas names columns 0, 1, ..., which is plain above other numbers.
        unlike = counting and not all(cell.isdigit() for cell in grid[below, named].flat)
        header = heading[start] or unlike or not numeric.any()
        if not header and (counting or words[start, named].any()):
            raise UserError(
                f"{source}, row {top[start][0]} ({', '.join(labels)[:60]}) could be a header or "
                "data. Say which with --data.header true or --data.header false."
            )
    left, index = filled[start:].any(0).argmax(), grid[start + 1 :, 0]
    right = np.flatnonzero(filled[start] if header else filled[start:].any(0))[-1] + 1
    names = list(grid[start, left:right]) if header else []
    counts_rows = all(map(str.isdigit, index)) and len(set(index)) == len(index) > 0
    if header and counts_rows and filled[start + 1 :, right:].any(1).all():
        names, right = ["", *names], right + 1  # R leaves the row names out of the header.
    if (
        header
        and grid[start + 2 :].size
        and _are_units(grid[start + 1, numeric], words[start + 1, numeric])
    ):
        log.info(f"{source}: leaving out the units in row {top[start + 1][0]}.")
        return top[start + 1][0] + 1, names, range(left, right)
    return top[start][0] + bool(header), names, range(left, right)


def _uncommented(top: list[Record], header: bool | None) -> list[Record]:
    """Drop the comments at the top, but for one that names each column, as numpy writes it."""
    body, comments = top, list[list[str]]()
    for _, (first, *rest) in top:
        if not first.startswith("#") or (first[1:].isalnum() and any(map(is_number, rest))):
            break
        body, comments = body[1:], [*comments, [*filter(None, [first.lstrip("# "), *rest])]]
    if not (comments and body) or header is False or not any(map(is_number, body[0][1])):
        return body
    units = sum(bool(_UNIT.fullmatch(name)) for name in comments[-1]) > len(comments[-1]) / 2
    (number, last), width = top[len(comments) - 1], sum(map(bool, body[0][1]))
    naming = [row for row in [*comments[-1 - units :], last] if len(row) == width]
    return [(number, naming[0]), *body] if naming else body


def _are_units(cells: np.ndarray, words: np.ndarray) -> bool:
    """Whether a row's cells in the columns of numbers are units, with no number among them."""
    units = sum(bool(_UNIT.fullmatch(cell)) for cell in cells[words])
    return units > words.sum() / 2 and not any(map(parts, cells))


def find_decimal(cells: pd.DataFrame) -> str | None:
    """The decimal mark that a table's first cells show, if they show one."""
    top = cells.iloc[: max(5, 2000 // cells.shape[1])].to_numpy().flat
    return evident_mark(found.digits for found in map(parts, top) if found)[0]


def refuse_summary(cells: pd.DataFrame, mark: str, source: str) -> None:
    """Refuse a last row that alone has a label such as Total or Average.

    Among few rows, a rating of Average may well be alone, so a number has to bear it out. A name
    such as All regions may be that of a place, so most numbers have to.
    """
    last, above = cells.iloc[-1].astype(cells.dtypes.iloc[0]), cells.iloc[:-1]
    for position, label in last[last.str.fullmatch(_SUMMARY) | last.str.fullmatch(_ALL)].items():
        if (above[position].str.lower() == label.lower()).any():
            continue
        summed = _summed_up(cells, mark)
        evident = any(summed) or len(above) > _FEW_ROWS or "total" in label.lower()
        if sum(summed) > len(summed) / 2 if re.fullmatch(_ALL, label) else evident:
            raise UserError(
                f"{source}, row {cells.index[-1]} is called {label!r}, so it seems to sum up the "
                "others. Remove it or, if it is a sample like them, move it up."
            )


def _summed_up(cells: pd.DataFrame, mark: str) -> list[bool]:
    """For each column of numbers that vary, whether its last one is a figure of the others."""
    found = []
    for _, column in cells.items():
        values = pd.Series(to_floats(digits_and_units(column)[0], mark))
        if (above := values[:-1].dropna()).nunique() > 2 and pd.notna(last := values.iloc[-1]):
            figures = above.agg(["sum", "mean", "median", "std"])
            found.append(bool(np.isclose(last, figures, 0.01, 0.01 * figures["std"]).any()))
    return found

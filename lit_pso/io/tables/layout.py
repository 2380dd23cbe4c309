"""Finding a table's separator, header and decimal mark in a file's first rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from statistics import mode
from typing import Any

import numpy as np
import pandas as pd

from lit_pso.core.errors import UserError

Record = tuple[int, list[str]]  # A row's number as an editor shows it, and its cells.

MISSING = ["", "na", "n/a", "nan", "null", "none", "?", "-", ".", "#n/a"]
NUMBER = r"[+-]?(?:[0-9]+{0}?[0-9]*|{0}[0-9]+)(?:[eE][+-]?[0-9]+)?"  # Takes the decimal mark.
is_number = re.compile(NUMBER.format("[.,]")).fullmatch
_UNIT = re.compile(r"[\[(].*|[kcmµun]?([smglVAWJNK]|Pa|Hz|mol)([/^*].*|\d)?|°.?|[%-]|deg|rad|min|h")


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
    merits = {}
    for separator in "\t;|, ":
        rows = [next(parser([line], separator)) for line in lines]
        below = rows[len(rows) // 2 :]
        if sum(len(row) > 1 for row in below) > 0.8 * len(below):
            numbers = sum(bool(is_number(cell.strip())) for row in below for cell in row)
            merits[separator] = separator != " ", numbers, max(Counter(map(len, rows)).values())
    return max(merits, key=merits.__getitem__, default="," if "," in "".join(lines) else "\t")


def find_table(top: list[Record], header: bool | None, source: str) -> tuple[int, list[str], range]:
    """The number of a table's first row, its header if it has one, and its columns."""
    width = max(len(cells) for _, cells in top[: len(top) // 2 + 1])
    top = _uncommented(top, header) or top
    grid = np.array([(cells + [""] * width)[:width] for _, cells in top], dtype=object)
    filled, numbers = grid != "", np.vectorize(is_number, [bool])(grid)
    words = ~numbers & np.vectorize(lambda cell: cell.lower() not in MISSING)(grid)
    below, left = slice(len(grid) // 2, None), filled.any(0).argmax()
    numeric, usual = numbers[below].sum(0) > words[below].sum(0), mode(filled[below].sum(1))
    heading, count = words[:, numeric].any(1) & ~numbers[:, numeric].any(1), filled.sum(1)
    # A title is short, or stands above a header. Names above their units both span the table.
    above = np.append((heading & (count == usual))[1:], False) & ((count != usual) | (usual == 1))
    titles = words[:, left] & (above | (count < max(min(2, usual), usual - 1)))
    start = int((titles | [cell.startswith("# ") for cell in grid[:, left]]).argmin())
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


def find_decimal(cells: pd.DataFrame, separator: str, source: str) -> str | None:
    """The decimal mark that most cells use, if any does. One that may group digits is refused."""
    text = cells.stack()
    marked = {m: text[text.str.fullmatch(rf"[+-]?\d*[{m}]\d+(?:[eE][+-]?\d+)?")] for m in ".,"}
    plain = {m: (~v.str.fullmatch(r"[+-]?[1-9]\d{0,2}.\d{3}")).sum() for m, v in marked.items()}
    mark = max(marked, key=lambda mark: (plain[mark], len(marked[mark])))
    if plain[mark] or marked[mark].empty:
        return mark if plain[mark] else None
    beside = cells[marked[mark].index.unique(1)].stack().str.fullmatch(r"\d{3}").any()
    if mark == "." and (separator in ("", ",") or not (beside or separator == ";")):
        return mark
    (row, _), value = next(marked[mark].items())
    raise UserError(
        f"{source}, row {row}: the {mark!r} in {value!r} could mark decimals or thousands. For "
        f"decimals pass --data.decimal {mark!r}; otherwise save it without thousands separators."
    )

"""Finding a table's separator, decimal mark and header in its first rows."""

import csv
from collections import Counter

import pandas as pd

from lit_pso.errors import UserError

SAMPLE_ROWS = 200
WHITESPACE = r"\s+"
MISSING = ["", "na", "n/a", "nan", "null", "none", "?", "-", "#n/a"]

_NUMBER = r"[+-]?(?:\d+{mark}?\d*|{mark}\d+)(?:[eE][+-]?\d+)?"


def is_number(cells: pd.Series, marks: str = ".,") -> pd.Series:
    """Which cells are finite numbers, written with one of the given decimal marks."""
    return cells.str.fullmatch(_NUMBER.format(mark=f"[{marks}]")).astype(bool)


def is_missing(cells: pd.Series) -> pd.Series:
    """Which cells are empty, or hold a usual word for a missing number."""
    return cells.str.lower().isin(MISSING)


def field_counts(lines: list[str], separator: str) -> list[int]:
    """How many fields each line has."""
    if separator == WHITESPACE:
        lines, separator = [" ".join(line.split()) for line in lines], " "
    return [len(fields) for fields in csv.reader(lines, delimiter=separator, skipinitialspace=True)]


def find_separator(lines: list[str]) -> str:
    """The first separator that splits most lines. Commas come late, as they may be decimal marks.

    Example:
        >>> find_separator(["a;b", "1,5;2,5"])
        ';'
    """
    lines = [line for line in lines if line.strip()]
    for separator in ("\t", ";", "|", ",", WHITESPACE):
        counts = field_counts(lines[len(lines) // 2 :], separator)
        if sum(count > 1 for count in counts) > 0.8 * len(counts):
            return separator
    return "," if any("," in line for line in lines) else "\t"


def find_decimal(cells: pd.DataFrame, source: str) -> str:
    """The decimal mark that most cells use."""
    sample = cells.head(10 * SAMPLE_ROWS).stack()
    numbers = sample[is_number(sample)]
    with_comma = numbers[numbers.str.contains(",", regex=False)]
    if len(with_comma) <= numbers.str.contains(".", regex=False).sum():
        return "."
    if with_comma.str.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}").all():
        raise UserError(
            f"{source}, row {with_comma.index[0][0]}: the comma in {with_comma.iloc[0]!r} could "
            "mark decimals or thousands. For decimals pass --data.decimal ','; otherwise save the "
            "file without thousands separators."
        )
    return ","


def uncomment_header(cells: pd.DataFrame) -> pd.DataFrame:
    """Take the # off a comment that names every column just above numbers, as numpy writes one."""
    comments = int(cells.iloc[:SAMPLE_ROWS, 0].str.startswith("#").cummin().sum())
    if not 0 < comments < len(cells):
        return cells
    last, below = ([cell for cell in cells.iloc[row] if cell] for row in (comments - 1, comments))
    names = [name for name in [last[0].lstrip("# "), *last[1:]] if name]
    if len(names) != len(below) or not is_number(cells.iloc[comments]).any():
        return cells
    cells = cells.iloc[comments - 1 :].copy()
    cells.iloc[0] = names + [""] * (cells.shape[1] - len(names))
    return cells


def find_start(cells: pd.DataFrame, header: bool | None, source: str) -> tuple[int, bool]:
    """The position of the table's first row, below any title, and whether that row is a header.

    A header has words in the columns that hold numbers further down.
    """
    sample = cells.head(SAMPLE_ROWS)
    filled, numbers = sample != "", sample.apply(is_number)
    words = ~numbers & ~sample.apply(is_missing)
    below = slice(len(sample) // 2, None)
    numeric = numbers.iloc[below].sum() > words.iloc[below].sum()
    width = Counter(filled.iloc[below].sum(axis=1)).most_common(1)[0][0]

    def is_header(row: int) -> bool:
        return bool(words.iloc[row][numeric].any() and not numbers.iloc[row][numeric].any())

    def is_title(row: int) -> bool:
        count = filled.iloc[row].sum()
        if count == width - 1 and cells.shape[1] > 1 and not filled.iat[row, 0]:
            return False  # The header of a table that was saved with its index.
        above_header = row + 1 < len(sample) and is_header(row + 1) and words.iat[row, 0]
        # Two rows of words that both span the table could also be names and their units.
        if above_header and filled.iloc[row + 1].sum() == width and (width == 1 or count != width):
            return True
        short = count < max(min(2, width), width - 1)
        return bool(words.iat[row, 0] and short) or sample.iat[row, 0].startswith("# ")

    start = next((row for row in range(len(sample)) if not is_title(row)), 0)
    if header is not None:
        return start, header
    first, named = sample.iloc[start], numeric & filled.iloc[start]
    if not numeric.any() or is_header(start):
        return start, True
    labels = list(first[filled.iloc[start]])
    counting = len(labels) > 1 and labels == [str(i) for i in range(len(labels))]
    if counting and not sample.iloc[below].loc[:, named].stack().str.isdigit().all():
        return start, True  # The header that pandas gives to unnamed columns.
    if counting or words.iloc[start][named].any():
        odd = first[named & words.iloc[start]]
        cause = f"has numbers but also {odd.iloc[0]!r}" if len(odd) else "counts 0, 1, ..."
        raise UserError(
            f"{source}, row {sample.index[start]} {cause}, so it could be a header or data. Say "
            "which with --data.header true or --data.header false."
        )
    return start, False

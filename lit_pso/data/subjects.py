"""Columns that say whose row it is: a patient's, a customer's, a machine's."""

import functools
import logging
import re
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from lit_pso.core.errors import UserError
from lit_pso.data.batch import Batch
from lit_pso.data.columns import find_column, has_column
from lit_pso.data.schema import Column
from lit_pso.data.values import cells_of, holds_text, values_of
from lit_pso.io.tables.dates import possible_formats
from lit_pso.io.tables.reading import TEXT, Sheet, frame_sheet

AUTO = "auto"

_PERSON = re.compile(
    r"(.* )?(patient|subject|subj|participant|respondent|person|user|customer|client|employee"
    r"|student|contact)(?P<sure> ?(id|no|nr|number|name|code))?|id|name"
    r"|(?P<certain>(.* )?(e ?mail|phone|ssn)( address| number)?|(first|last|full|sur) ?name"
    r"|(.* )?(account|acct|member|card|policy) ?(no|nr|number))"
)
_KEY = re.compile(r"(.* )?(id|uuid|guid)")
_COUNTER = re.compile(r"(row|record|serial)( (no|nr|number|index))?|no|nr|idx")
_MEASURE = r"\W*\d*[.,:]\d[^.]*|\d+ \D+"  # As in 0.5, 12:30 and 12 kg.
_FEWEST = 10  # Subjects. With fewer, a tenth of the rows cannot be held out.
_MANY, _VERY_MANY = 15, 60  # Labels, counted as 1 / the chance that two rows share one.
_FEW_ROWS = 10  # For a label. So few say little about a category.
_TELLING, _ALIKE = 0.9, 0.5  # Shares of another column's variance that lie between the labels.
_BY_CHANCE = 1e-6
_COMPARED = 32  # Columns.

log = logging.getLogger(__name__)


class Subjects(NamedTuple):
    """What a table says of its subjects.

    Attributes:
        group: The name of the column to split by, if there is one.
        identifiers: The positions of the columns that are no inputs, since they name subjects.
    """

    group: str | None
    identifiers: list[int]


def find_subjects(
    sheet: Sheet,
    group: str | int | None,
    inputs: Sequence[int],
    spared: Container[int] = (),
) -> Subjects:
    """Find the identifiers that repeat, and choose the column to split by.

    Args:
        sheet: The table.
        group: A column, or `AUTO` to take an identifier, or None for no column.
        inputs: The positions of the columns that a model would otherwise learn from.
        spared: Those that have a role of their own, such as a target, and are no identifiers.
    """
    found, used = list[tuple[bool, int, int]](), set(inputs)
    compared = functools.cache(lambda: _measurements(sheet, inputs))
    for position, name in enumerate(map(_words, sheet.names)):
        if position in spared or position in sheet.reserved:
            continue
        is_used, person, is_key = position in used, _PERSON.fullmatch(name), _is_key(name)
        if is_used and not is_key and not holds_text(sheet, position):
            continue
        if not len(labels := _labels(sheet, position)) or labels.is_unique:
            continue
        count, addresses = labels.nunique(), labels[:1000].str.contains(r"\S@\S").mean() > 0.5
        # A `customer` may be new or returning, and `has_email` yes or no.
        fewest = 3 if person and person.lastgroup in ("sure", "certain") else _FEWEST
        if addresses or (count >= fewest and (person or (is_key and not is_used))):
            found.append((not (addresses or person), count, position))
        elif _effective_count(labels) >= _MANY:
            others = compared().drop(columns=position, errors="ignore")
            if _acts_as_identifier(labels, others, is_used, is_key or holds_text(sheet, position)):
                found.append((True, count, position))
    identifiers = [position for *_, position in found]
    if group == AUTO:
        chosen = next((p for _, count, p in sorted(found) if count >= _FEWEST), None)
    else:
        chosen = None if group is None else find_column(sheet, group, "--data.group")
        identifiers += [chosen] if chosen is not None and chosen not in spared else []
    left_out = [position for position in dict.fromkeys(identifiers) if position in used]
    return Subjects(None if chosen is None else sheet.names[chosen], left_out)


def serial_numbers(sheet: Sheet, inputs: Sequence[int]) -> list[int]:
    """The positions of the inputs that are named as keys, and give each row a number of its own."""
    found = []
    for position in inputs:
        name = sheet.names[position]
        if _is_key(words := _words(name)) or _COUNTER.fullmatch(words):
            labels = _as_text(cells_of(sheet, position))
            if labels.is_unique and labels.str.isdecimal().all():
                found.append(position)
                log.info(
                    f"{sheet.source}: column {name!r} only numbers the rows, so the model does not "
                    "see it. To use it, list the inputs in --data.columns."
                )
    return found


def log_subjects(sheet: Sheet, subjects: Subjects, in_file: bool = True) -> None:
    """Say what was taken for subjects, and how to overrule that."""
    if subjects.group is not None:
        labels = _as_text(sheet.cells[find_column(sheet, subjects.group, "--data.group")])
        count = labels[labels != ""].nunique()
        remedy = "--data.group names another column, or null." if in_file else "`group` overrules."
        log.info(
            f"{sheet.source}: column {subjects.group!r} names {count:,} subjects. Each "
            f"stays on one side of every split, so held-out figures are for new subjects. {remedy}"
        )
    for name in (sheet.names[position] for position in subjects.identifiers):
        remedy = f"pass --data.categorical '[{name}]'" if in_file else "give it the category dtype"
        log.info(
            f"{sheet.source}: column {name!r} is an identifier, so the model does not see it. If "
            f"it is a category, {remedy}."
        )


def without_identifiers(values: Any, choose: bool) -> tuple[Any, pd.Series | None]:
    """A dataframe less its identifiers that repeat, and the one to split by if it may `choose`."""
    if not isinstance(values, pd.DataFrame):
        return values, None
    is_named = any(_is_key(_words(str(name))) for name in values.columns)
    if not is_named and all(dtype.kind in "biuf" for dtype in values.dtypes):
        return values, None
    sheet = frame_sheet(values)
    declared = [i for i, dtype in enumerate(values.dtypes) if dtype == "category"]
    subjects = find_subjects(sheet, AUTO if choose else None, list(sheet.cells), declared)
    if not (kept := [i for i in sheet.cells if i not in subjects.identifiers]):
        raise UserError("The dataframe has only identifiers. Give categories the category dtype.")
    log_subjects(sheet, subjects, in_file=False)
    labels = None if subjects.group is None else sheet.cells[sheet.names.index(subjects.group)]
    return values.iloc[:, kept], labels


def subjects_of(sheet: Sheet, group: str | None, rows: Batch) -> np.ndarray | None:
    """The `subject_keys` of some numbered rows, if the sheet has that column."""
    if group is None or rows.row is None or not has_column(sheet, group):
        return None
    return subject_keys(
        cells_of(sheet, find_column(sheet, group, "--data.group"))[rows.row.numpy()]
    )


def subject_keys(labels: ArrayLike) -> np.ndarray:
    """A number for each row's label, the same in every file. It is 0 for an empty one.

    Example:
        >>> first, second, empty = subject_keys([7.0, "7", None])
        >>> bool(first == second), int(empty)
        (True, 0)
    """
    text = _as_text(pd.Series(np.asarray(labels, dtype=object))).to_numpy(object)
    return np.where(text == "", np.uint64(0), pd.util.hash_array(text))


def _as_text(cells: pd.Series) -> pd.Series:
    return cells.astype(TEXT).fillna("").str.strip().str.removesuffix(".0").str.lower()


def _labels(sheet: Sheet, position: int) -> pd.Series:
    """A column's filled cells as text, or none of them if they are dates or measures."""
    labels = _as_text(cells := cells_of(sheet, position))
    labels = labels[labels != ""]
    measured = labels[:1000].str.fullmatch(_MEASURE).sum() > len(labels[:1000]) / 10
    return labels[:0] if measured or possible_formats(cells.iloc[:1000]) else labels


def _words(name: str) -> str:
    """`PatientID` and `patient_id` both become `patient id`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub("([a-z])([A-Z])", r"\1 \2", name))).lower()


def _is_key(words: str) -> bool:
    return bool(_PERSON.fullmatch(words) or _KEY.fullmatch(words))


def _effective_count(labels: pd.Series) -> float:
    """The number of labels, if all were equally common, that would give as many equal pairs."""
    return float(1 / labels.value_counts(normalize=True).pow(2).sum())


def _measurements(sheet: Sheet, positions: Iterable[int]) -> pd.DataFrame:
    """The ranks of the numeric columns, less those that only follow the order of the rows."""
    ranks: dict[int, pd.Series] = {}
    for position in positions:
        if len(ranks) < _COMPARED and not holds_text(sheet, position):
            values = pd.Series(values_of(sheet, position, Column("")), sheet.cells.index)
            if values.nunique() >= _FEWEST and not values.is_monotonic_increasing:
                ranks[position] = values.rank()
    return pd.DataFrame(ranks, sheet.cells.index)


def _acts_as_identifier(labels: pd.Series, others: pd.DataFrame, used: bool, named: bool) -> bool:
    """Whether labels have a few rows each, or another column tells their rows from all others.

    The bar is lower for a column that is left out anyway. Numbers that are not `named` as labels
    must also be arbitrary: rows with the next age are alike, and those of the next patient are not.
    """
    count, distinct = _effective_count(labels), labels.nunique()
    if (used and distinct > len(labels) / 2) or not (named or labels.str.isdecimal().all()):
        return False
    if named and count > max(_VERY_MANY, len(labels) / _FEW_ROWS):
        return True
    others = others.loc[labels.index]
    grouped = others.groupby(labels if named else labels.astype(float))
    within = (others - grouped.transform("mean")).pow(2).sum() / others.var()
    repeats, between = len(labels) - distinct, _TELLING if used else _ALIKE
    alike = within < min((1 - between) * repeats, stats.chi2.ppf(_BY_CHANCE, repeats))
    if not named:
        alike &= grouped.mean().diff().pow(2).mean() > others.var()
    return bool(alike.any())

"""How a column is to be read: as numbers, as dates or as categories."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date

import numpy as np

from lit_pso.core.errors import UserError
from lit_pso.data.columns import find_column
from lit_pso.data.schema import Column
from lit_pso.data.values import are_empty, cells_of, holds_text, unit_of
from lit_pso.io.tables.dates import around, possible_formats, to_days, year_of
from lit_pso.io.tables.labels import MAX_CATEGORIES, caseless, find_categories
from lit_pso.io.tables.reading import Sheet

Place = tuple[Sheet, int]
Bounds = Mapping[str, Sequence[float | None]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Declared:
    """What the user says of some columns, by their names or positions."""

    categorical: Sequence[str | int] = ()
    dates: Mapping[str, str | None] = field(default_factory=dict)
    bounds: Bounds = field(default_factory=dict)

    def column(self, places: Sequence[Place], remedy: str) -> Column:
        """A column, from its place in each file. `remedy` says how to leave it out."""
        sheet, position = places[0]
        name = sheet.names[position]
        forced = self.is_categorical(sheet, position)
        dates = {_find(sheet, key, "--data.dates"): form for key, form in self.dates.items()}
        bounds = {_find(sheet, key, "--data.bounds"): pair for key, pair in self.bounds.items()}
        form = None if forced else dates[position] if position in dates else _date_format(places)
        labels = any(holds_text(*place) for place in places)
        labels |= position not in bounds and _holds_codes(sheet, position)
        if form:
            column = Column(name, date_format=form)
        elif forced or labels:
            column = Column(name, _shared_categories(places, remedy, forced))
        else:
            column = Column(name, unit=unit_of(sheet, position))
        if position not in bounds:
            return column
        if column.categories or form:
            raise UserError(f"--data.bounds names {name!r}, which does not hold numbers.")
        return replace(column, bounds=_checked(name, bounds[position]))

    def is_categorical(self, sheet: Sheet, position: int) -> bool:
        """Whether the user has named a column as one of categories."""
        return position in [find_column(sheet, n, "--data.categorical") for n in self.categorical]


def with_bounds(columns: list[Column], bounds: Bounds) -> list[Column]:
    """The columns, with the bounds that are declared for some of their names."""
    if strangers := set(bounds) - {column.name for column in columns if not column.categories}:
        raise UserError(f"bounds names {min(strangers)!r}, which is no column of numbers.")
    checked = {name: _checked(name, pair) for name, pair in bounds.items()}
    return [replace(column, bounds=checked.get(column.name)) for column in columns]


def categories_of(sheet: Sheet, position: int, remedy: str, exact: bool = False) -> list[str]:
    """A column's different values. One that looks like an identifier is refused."""
    where = f"{sheet.source}: column {sheet.names[position]!r}"
    cells, words = cells_of(sheet, position), holds_text(sheet, position)
    return find_categories(cells, words, exact, where, remedy)


def _holds_codes(sheet: Sheet, position: int) -> bool:
    """Whether a column is a few codes of one length, such as 02139, whose zeros are no padding."""
    cells = cells_of(sheet, position)
    if cells.dtype.kind == "f" or not cells.str.fullmatch(r"0\d{3,}").any():
        return False
    cells = cells[~are_empty(cells)]
    few = cells.nunique() <= min(MAX_CATEGORIES, len(cells) / 2)
    return bool(few and cells.str.isdigit().all() and cells.str.len().nunique() == 1)


def _find(sheet: Sheet, key: str | int, flag: str) -> int:
    """A mapping's keys come as text, positions too."""
    is_position = key not in sheet.names and str(key).lstrip("-").isdigit()
    return find_column(sheet, int(key) if is_position else key, flag)


def _checked(name: str, pair: Sequence[float | None]) -> list[float | None]:
    sides = [None if side is None or abs(side) == float("inf") else float(side) for side in pair]
    if len(sides) != 2 or (sides[0] is not None and sides[1] is not None and sides[0] >= sides[1]):
        raise UserError(f"--data.bounds: {name!r} needs [low, high], with null for an open side.")
    return sides


def _shared_categories(places: Sequence[Place], remedy: str, exact: bool) -> list[str]:
    text_first = sorted(places, key=lambda place: not holds_text(*place))
    found = [categories_of(*place, remedy, exact) for place in text_first]
    first = {} if exact else {caseless(value): value for value in found[0]}
    found[1:] = [
        [v if v in found[0] else first.get(caseless(v), v) for v in own] for own in found[1:]
    ]
    categories = list(dict.fromkeys(value for values in found for value in values))
    if lone := [value for value in categories if not all(value in values for values in found)]:
        name = places[0][0].names[places[0][1]]
        log.warning(f"Column {name!r}: {lone[:6]} occur in only one of the files.")
    return categories


def _date_format(places: Sequence[Place]) -> str | None:
    found = [possible_formats(cells_of(*place)) for place in places]
    forms = [form for form in found[0] if all(form in own for own in found)] or found[0]
    if not all(found):
        return None
    sheet, position = places[0]
    if forms[1:]:
        raise UserError(
            f"{sheet.source}: the dates in column {sheet.names[position]!r} could have the day or "
            f'the month first. Say which with {_dates_flag(*places[0], forms[0])}, or "{forms[1]}".'
        )
    return _with_century(sheet, position, forms[0]) if "%y" in forms[0] else forms[0]


def _with_century(sheet: Sheet, position: int, form: str) -> str:
    """Two-digit years are taken to lie between 1969 and today. Any other one is asked about."""
    cells, today = cells_of(sheet, position), date.today().year
    days, where = to_days(cells, form), f"{sheet.source}: column {sheet.names[position]!r}"
    first, last = year_of(np.nanmin(days)), year_of(np.nanmax(days))
    if last > today:
        raise UserError(
            f"{where} has two-digit years, so the century is not known: "
            f"{cells.iloc[np.nanargmax(days)]!r} could be in {last - 100} or in {last}. Give the "
            f"earliest year that a date may have, as in "
            f"{_dates_flag(sheet, position, f'{form} from {today - 99}')} for dates in the past."
        )
    log.info(
        f"{where} has two-digit years, which are read as {first} to {last}. For another century, "
        f"pass {_dates_flag(sheet, position, f'{form} from 1900')}."
    )
    return around(form, (np.nanmin(days) + np.nanmax(days)) / 2)


def _dates_flag(sheet: Sheet, position: int, form: str) -> str:
    return f"--data.dates '{{{sheet.names[position]}: \"{form}\"}}'"

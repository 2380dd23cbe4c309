"""How a column is to be read: as numbers, as dates or as categories."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from lit_pso.core.errors import UserError
from lit_pso.data.columns import find_column
from lit_pso.data.encoding import cells_of, holds_text
from lit_pso.data.schema import Column
from lit_pso.io.tables.dates import possible_formats
from lit_pso.io.tables.labels import find_categories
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
        forced = position in [find_column(sheet, n, "--data.categorical") for n in self.categorical]
        dates = {_find(sheet, key, "--data.dates"): form for key, form in self.dates.items()}
        bounds = {_find(sheet, key, "--data.bounds"): pair for key, pair in self.bounds.items()}
        form = None if forced else dates[position] if position in dates else _date_format(places)
        if not form and (forced or any(holds_text(*place) for place in places)):
            column = Column(name, _shared_categories(places, remedy))
        else:
            column = Column(name, date_format=form)
        if position not in bounds:
            return column
        if column.categories or form:
            raise UserError(f"--data.bounds names {name!r}, which does not hold numbers.")
        return Column(name, bounds=_checked(name, bounds[position]))


def with_bounds(columns: list[Column], bounds: Bounds) -> list[Column]:
    """The columns, with the bounds that are declared for some of their names."""
    if strangers := set(bounds) - {column.name for column in columns if not column.categories}:
        raise UserError(f"bounds names {min(strangers)!r}, which is no column of numbers.")
    checked = {name: _checked(name, pair) for name, pair in bounds.items()}
    return [replace(column, bounds=checked.get(column.name)) for column in columns]


def categories_of(sheet: Sheet, position: int, remedy: str) -> list[str]:
    """A column's different values. One that looks like an identifier is refused."""
    where = f"{sheet.source}: column {sheet.names[position]!r}"
    return find_categories(cells_of(sheet, position), holds_text(sheet, position), where, remedy)


def _find(sheet: Sheet, key: str | int, flag: str) -> int:
    """A mapping's keys come as text, positions too."""
    is_position = key not in sheet.names and str(key).lstrip("-").isdigit()
    return find_column(sheet, int(key) if is_position else key, flag)


def _checked(name: str, pair: Sequence[float | None]) -> list[float | None]:
    sides = [None if side is None or abs(side) == float("inf") else float(side) for side in pair]
    if len(sides) != 2 or (sides[0] is not None and sides[1] is not None and sides[0] >= sides[1]):
        raise UserError(f"--data.bounds: {name!r} needs [low, high], with null for an open side.")
    return sides


def _shared_categories(places: Sequence[Place], remedy: str) -> list[str]:
    text_first = sorted(places, key=lambda place: not holds_text(*place))
    found = [categories_of(*place, remedy) for place in text_first]
    categories = list(dict.fromkeys(value for values in found for value in values))
    if lone := [value for value in categories if not all(value in values for values in found)]:
        name = places[0][0].names[places[0][1]]
        log.warning(f"Column {name!r}: {lone[:6]} occur in only one of the files.")
    return categories


def _date_format(places: Sequence[Place]) -> str | None:
    found = [possible_formats(cells_of(*place)) for place in places]
    forms = [form for form in found[0] if all(form in own for own in found)] or found[0]
    if not all(found) or len(forms) == 1:
        return forms[0] if all(found) else None
    sheet, position = places[0]
    name = sheet.names[position]
    problem = (
        f"{sheet.source}: the dates in column {name!r} could have the day or the month first. Say "
        f'which with --data.dates \'{{{name}: "{forms[0]}"}}\', or "{forms[1]}".'
    )
    with suppress(UserError):
        categories_of(sheet, position, "")
        log.warning(f"Warning: {problem} Until then they are categories.")
        return None
    raise UserError(problem)

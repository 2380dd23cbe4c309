"""What the datamodules for tables share: how files are read, and which columns are used."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from lit_pso.core.errors import UserError
from lit_pso.data import Column, InMemoryDataModule
from lit_pso.data.columns import find_column, has_column
from lit_pso.data.describing import Declared, Place
from lit_pso.data.encoding import Missing, read_input
from lit_pso.data.inspection import Wild
from lit_pso.data.sampling import InputChunk
from lit_pso.data.subjects import AUTO, Subjects, find_subjects, log_subjects, serial_numbers
from lit_pso.io.tables.reading import Format, Sheet


class TableFiles(InMemoryDataModule):
    """The settings for reading and splitting tables. A subclass says which files there are.

    Args:
        columns: The columns to use, by name or position. All of them by default.
        exclude: Columns to leave out.
        val_fraction: The share of rows kept for validation.
        test_fraction: The share of rows kept for testing.
        missing: Whether a row with an empty cell is an error, is dropped, or is kept.
        separator: The character between fields, or the word tab or space. Detected by default.
        decimal: The decimal mark. Detected by default.
        header: Whether the first row names the columns. Detected by default.
        encoding: The text's encoding.
        batch_size: Training rows in a batch on each device.
        eval_batch_size: Rows in a batch on each device outside training.
        seed: Fixes the split, and any noise added to it.
        na_values: More values that stand for an empty cell, such as -999.
        categorical: Input columns to take as categories, though they hold numbers.
        wild: Whether training and validation drop or keep rows with a code such as -999.
        bounds: For some columns, the [low, high] that no value, mass or draw may pass.
        dates: For some columns, how their dates are written, as in "%d/%m/%Y". null for no dates.
        group: The column that names each row's subject, who stays on one side of every split.
            `auto` takes an identifier that repeats, even an excluded one. null takes none.
    """

    frozen = InMemoryDataModule.frozen | {
        "columns",
        "exclude",
        "categorical",
        "bounds",
        "dates",
        "wild",
        "group",
        "val_fraction",
        "test_fraction",
    }

    def __init__(
        self,
        columns: list[int | str] | None = None,
        exclude: list[int | str] | None = None,
        val_fraction: float = 0.1,
        test_fraction: float = 0.1,
        missing: Missing = "error",
        separator: str | None = None,
        decimal: Literal[".", ","] | None = None,
        header: bool | None = None,
        encoding: str = "utf-8-sig",
        batch_size: int = 256,
        eval_batch_size: int = 4096,
        seed: int = 0,
        na_values: list[str | int | float] | None = None,
        categorical: list[int | str] | None = None,
        wild: Wild = "drop",
        bounds: dict[str, list[float | None]] | None = None,
        dates: dict[str, str | None] | None = None,
        group: int | str | None = AUTO,
    ) -> None:
        super().__init__(batch_size, eval_batch_size, seed)
        if min(val_fraction, test_fraction) < 0 or val_fraction + test_fraction >= 1:
            raise UserError(
                "--data.val_fraction and --data.test_fraction must be 0 or more, and sum below 1."
            )
        self.columns, self.exclude = columns, exclude or []
        self.fractions = val_fraction, test_fraction
        self.missing = missing
        self.format = Format(separator, decimal, header, encoding, na_values or ())
        self.categorical, self.wild, self.group = categorical or [], wild, group
        self._declared = Declared(self.categorical, dates or {}, bounds or {})

    def read_input(self, path: Path, keep: list[str | int]) -> Iterator[InputChunk]:
        if self.missing == "keep" and not all(column.kind for column in self.schema.inputs):
            raise UserError("--data.missing keep: this model knows no column types. Fit it again.")
        return read_input(path, self.format, self.schema, keep, self.missing)

    def _input_column(self, *places: Place) -> Column:
        """A column of `x`, from its position in each file."""
        return self._declared.column(places, self._exclusion(places[0][0].names[places[0][1]]))

    def _subjects(self, sheet: Sheet, inputs: list[int], spared: Sequence[int] = ()) -> Subjects:
        """The column to split by, and the identifiers among the inputs. The user's word holds."""
        declared = [name for name in self.categorical if has_column(sheet, name)]
        spared = [*spared, *(find_column(sheet, name, "--data.categorical") for name in declared)]
        subjects = find_subjects(sheet, self.group, inputs, spared)
        log_subjects(sheet, subjects)
        if self.columns is None:
            others = [p for p in inputs if p not in spared and p not in subjects.identifiers]
            subjects.identifiers.extend(serial_numbers(sheet, others) if others[1:] else [])
        if set(inputs) <= set(subjects.identifiers):
            name = sheet.names[inputs[0]]
            raise UserError(
                f"{sheet.source}: column {name!r} is an identifier, and there is no other to learn "
                f"from. If it is a category, pass --data.categorical '[{name}]'."
            )
        return subjects

    def _exclusion(self, *names: str) -> str:
        return (
            f"Leave it out with --data.exclude '[{','.join(map(str, [*self.exclude, *names]))}]'."
        )

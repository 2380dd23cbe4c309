"""What a model knows of its data's columns, as plain data that a checkpoint can hold."""

from dataclasses import dataclass, field
from typing import Any, Literal

Coding = Literal["features", "numbers", "cells"]
Kind = Literal["continuous", "rounded", "count", "levels", "category", "date"]


@dataclass(frozen=True)
class Column:
    """One column that a model uses.

    Attributes:
        name: Its header, or its position as text where the file has none.
        categories: The values of a text input or of a label. None for numbers.
        resolution: The width of the uniform noise that dequantises it; 0 for none.
        date_format: How its dates are written. Models see them as days since 1970.
        bounds: The least and the greatest value that the user allows. Either may be None.
        kind: Its type. None where it was never looked for, as behind a loader.
        step: The grid that its values lie on; 0 for none.
        spikes: The values that have a mass of their own, the commonest first.
        limits: The least and the greatest value that a draw may have. Either may be None.
        coarse: Whether it has too few values, or too large a spike, for a smooth density.
        gaps: Whether it had empty cells.
        fill: Its median, which stands in for an empty cell among features.
        unit: The currency or unit that its cells show, as in $5 or 12 kg.
    """

    name: str
    categories: list[str] | None = None
    resolution: float = 0.0
    date_format: str | None = None
    bounds: list[float | None] | None = None
    kind: Kind | None = None
    step: float = 0.0
    spikes: list[float] = field(default_factory=list)
    limits: list[float | None] | None = None
    coarse: bool = False
    gaps: bool = False
    fill: float = 0.0
    unit: str = ""

    @property
    def feature_names(self) -> list[str]:
        """A name for its value or for each of its categories, and one for being empty."""
        one_hot = [f"{self.name}={value}" for value in self.categories or []]
        return (one_hot or [self.name]) + [f"{self.name} is empty"] * self.gaps


@dataclass(frozen=True)
class Schema:
    """The columns behind a batch's `x` and `y`.

    Attributes:
        inputs: The columns of `x`.
        targets: The columns of `y`.
        file_columns: All columns of the training file, in order, to read input with no header.
        image_shape: The (channels, height, width) of `x` where it holds images, and no columns.
        given: How many of the inputs, from the first, are conditions for the others.
        legacy_split: Split as checkpoints of format 1 were: all identical rows on one side, and
            no row with an outlying cell left out.
        coding: How `x` holds the inputs, which the model chooses. As `features`, a category is
            one-hot, and an empty cell is filled and flagged. As `cells`, each column has one place,
            with a category's index, NaN for an empty cell, and no noise. `numbers` are cells with
            the noise of each column's resolution.
        group: The name of the file's column whose subjects each stay on one side of the split.
        time: The name of the input that is the time of a series, whose latest rows are for testing.
        rules: What all rows keep, as the plain data of `lit_pso.data.rules`.
        gap_trees: Which cells are empty, as the plain data of `lit_pso.data.gaps`.

    Example:
        >>> Schema([Column("age"), Column("eye", ["blue", "brown"])]).feature_names
        ['age', 'eye=blue', 'eye=brown']
    """

    inputs: list[Column]
    targets: list[Column] = field(default_factory=list)
    file_columns: list[str] = field(default_factory=list)
    image_shape: list[int] = field(default_factory=list)
    given: int = 0
    legacy_split: bool = False
    coding: Coding = "features"
    group: str | None = None
    time: str | None = None
    rules: list[dict[str, Any]] = field(default_factory=list)
    gap_trees: list[dict[str, Any]] = field(default_factory=list)

    def names_of(self, column: Column) -> list[str]:
        """A name for each place in `x` that a column fills."""
        return column.feature_names if self.coding == "features" else [column.name]

    @property
    def feature_names(self) -> list[str]:
        """A name for each place in `x`."""
        return [name for column in self.inputs for name in self.names_of(column)]

    @property
    def features(self) -> int:
        """The width of `x`."""
        return len(self.feature_names)

    @property
    def conditions(self) -> "Schema":
        """The schema of the given columns alone."""
        return Schema(self.inputs[: self.given], file_columns=self.file_columns, coding=self.coding)

    @property
    def modelled(self) -> list[Column]:
        """The inputs that are not conditions."""
        return self.inputs[self.given :]

    @property
    def reading(self) -> object:
        """All that decides which cells a file gives, and how they are split."""
        columns = [(c.name, c.categories, c.date_format) for c in (*self.inputs, *self.targets)]
        return columns, self.image_shape, self.given, self.legacy_split, self.group, self.time

    @classmethod
    def numbered(cls, features: int) -> "Schema":
        """Numeric inputs named x0, x1, and so on."""
        return cls([Column(f"x{i}") for i in range(features)])

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Schema":
        """The inverse of `dataclasses.asdict`."""
        columns = {role: [Column(**c) for c in data[role]] for role in ("inputs", "targets")}
        arguments: dict[str, Any] = data | columns
        return cls(**arguments)

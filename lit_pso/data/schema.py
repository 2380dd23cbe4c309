"""What a model knows of its data's columns, as plain data that a checkpoint can hold."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Column:
    """One column that a model uses.

    Attributes:
        name: Its header, or its position as text where the file has none.
        categories: The values of a text input or of a label. None for numbers.
        resolution: The width of the uniform noise that dequantises it; 0 for none.
    """

    name: str
    categories: list[str] | None = None
    resolution: float = 0.0


@dataclass(frozen=True)
class Schema:
    """The columns behind a batch's `x` and `y`.

    Attributes:
        inputs: The columns of `x`. One with categories fills a place for each of them.
        targets: The columns of `y`.
        file_columns: All columns of the training file, in order, to read input with no header.
        image_shape: The (channels, height, width) of `x` where it holds images, and no columns.
        given: How many of the inputs, from the first, are conditions for the others.
        legacy_split: Split as checkpoints of format 1 were: all identical rows on one side, and
            no row with a wild cell left out.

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

    @property
    def feature_names(self) -> list[str]:
        """A name for each place in `x`."""
        names: list[str] = []
        for column in self.inputs:
            one_hot = [f"{column.name}={value}" for value in column.categories or []]
            names += one_hot or [column.name]
        return names

    @property
    def features(self) -> int:
        """The width of `x`."""
        return len(self.feature_names)

    @property
    def conditions(self) -> "Schema":
        """The schema of the given columns alone."""
        return Schema(self.inputs[: self.given], file_columns=self.file_columns)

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

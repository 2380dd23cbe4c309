"""Where data comes from. Configs name these by class path; `lit_pso` never imports them."""

from datamodules.tables import ClassificationTable, RegressionTable, Table
from datamodules.toys import Columns, RotatedColumns, Spiral, ToyDensity

__all__ = [
    "ClassificationTable",
    "Columns",
    "RegressionTable",
    "RotatedColumns",
    "Spiral",
    "Table",
    "ToyDensity",
]

"""Where data comes from. Configs name these by class path; `lit_pso` never imports them."""

from datamodules.image import ImageFunction
from datamodules.tables import ClassificationTable, RegressionTable, Table
from datamodules.toys import Columns, RotatedColumns, Spiral, ToyDensity
from datamodules.wave import Wave

__all__ = [
    "ClassificationTable",
    "Columns",
    "ImageFunction",
    "RegressionTable",
    "RotatedColumns",
    "Spiral",
    "Table",
    "ToyDensity",
    "Wave",
]

"""Where data comes from. Configs name these by class path; `lit_pso` never imports them."""

from datamodules.cifar10 import CIFAR10
from datamodules.image import ImageFunction
from datamodules.labelled_images import Images
from datamodules.tables import ClassificationTable, RegressionTable, Table
from datamodules.toys import Columns, RotatedColumns, Spiral, ToyDensity
from datamodules.wave import Wave

__all__ = [
    "CIFAR10",
    "ClassificationTable",
    "Columns",
    "ImageFunction",
    "Images",
    "RegressionTable",
    "RotatedColumns",
    "Spiral",
    "Table",
    "ToyDensity",
    "Wave",
]

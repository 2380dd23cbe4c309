"""Where data comes from. Configs name these by class path; `lit_pso` never imports them."""

from datamodules.blurred import BlurredCIFAR10
from datamodules.cifar import CIFAR10, CIFAR100
from datamodules.curves import Periodic, Wave
from datamodules.image import ImageFunction
from datamodules.labelled_images import Images
from datamodules.tables import ClassificationTable, RegressionTable, Table
from datamodules.toys import (
    Banana,
    Columns,
    Grid,
    OneArmSpiral,
    Ring,
    RotatedColumns,
    Spiral,
    ToyDensity,
)
from datamodules.two_files import TwoImageSets, TwoTables

__all__ = [
    "CIFAR10",
    "CIFAR100",
    "Banana",
    "BlurredCIFAR10",
    "ClassificationTable",
    "Columns",
    "Grid",
    "ImageFunction",
    "Images",
    "OneArmSpiral",
    "Periodic",
    "RegressionTable",
    "Ring",
    "RotatedColumns",
    "Spiral",
    "Table",
    "ToyDensity",
    "TwoImageSets",
    "TwoTables",
    "Wave",
]

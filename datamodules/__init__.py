"""Where data comes from. Configs name these by class path; `lit_pso` never imports them."""

from datamodules.blurred import BlurredCIFAR10
from datamodules.cifar import CIFAR10, CIFAR100
from datamodules.image import ImageFunction
from datamodules.labelled_images import Images
from datamodules.periodic import Periodic
from datamodules.score_toys import Banana, Grid, OneArmSpiral
from datamodules.tables import ClassificationTable, RegressionTable, Table
from datamodules.toys import Columns, Ring, RotatedColumns, Spiral, ToyDensity
from datamodules.two_files import TwoImageSets, TwoTables
from datamodules.wave import Wave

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

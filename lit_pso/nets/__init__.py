"""Surfaces and their layers. A surface takes `in_features` first and maps (N, d) to (N,)."""

from lit_pso.nets.convolutional import ConvolutionalSurface
from lit_pso.nets.layers import BlockLinear, PeriodicFeatures
from lit_pso.nets.rkhs import RKHSSurface
from lit_pso.nets.surfaces import BlockDiagonalSurface, DenseSurface, SmoothSurface

__all__ = [
    "BlockDiagonalSurface",
    "BlockLinear",
    "ConvolutionalSurface",
    "DenseSurface",
    "PeriodicFeatures",
    "RKHSSurface",
    "SmoothSurface",
]

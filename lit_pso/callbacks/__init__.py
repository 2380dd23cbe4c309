"""Callbacks: what a run logs, draws and writes."""

from lit_pso.callbacks.conv_gp import ConvGPFigures
from lit_pso.callbacks.dashboard import Figures
from lit_pso.callbacks.density import DensityFigures
from lit_pso.callbacks.gp import GPFigures
from lit_pso.callbacks.kernel_alignment import KernelAlignment
from lit_pso.callbacks.ratio import RatioFigures
from lit_pso.callbacks.samples import SampleFigures

__all__ = [
    "ConvGPFigures",
    "DensityFigures",
    "Figures",
    "GPFigures",
    "KernelAlignment",
    "RatioFigures",
    "SampleFigures",
]

"""Callbacks: what a run logs, draws and writes."""

from lit_pso.callbacks.conv_gp import ConvGPFigures
from lit_pso.callbacks.dashboard import Figures
from lit_pso.callbacks.density import DensityFigures
from lit_pso.callbacks.gp import GPFigures
from lit_pso.callbacks.kernel_alignment import KernelAlignment

__all__ = ["ConvGPFigures", "DensityFigures", "Figures", "GPFigures", "KernelAlignment"]

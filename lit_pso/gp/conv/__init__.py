"""Convolutional GPs: f(x) is a weighted mean of a GP g over an image's patches.

Symbols, beside those of `lit_pso.gp`:

    B, P, D   images in a batch, patches in an image, and values in a patch
    w         the patch weights
    z         an inducing point: a patch's D values, then its (row, column) position in [0, 1]
"""

from lit_pso.gp.conv.deep import HiddenLayer
from lit_pso.gp.conv.kernel import ConvolutionalKernel
from lit_pso.gp.conv.model import ConvolutionalGP
from lit_pso.gp.conv.patches import Patches
from lit_pso.gp.conv.pooled import KernelLayer, PooledGPLayer
from lit_pso.gp.conv.stack import LayerStack
from lit_pso.gp.conv.strategy import PatchVariationalStrategy

__all__ = [
    "ConvolutionalGP",
    "ConvolutionalKernel",
    "HiddenLayer",
    "KernelLayer",
    "LayerStack",
    "PatchVariationalStrategy",
    "Patches",
    "PooledGPLayer",
]

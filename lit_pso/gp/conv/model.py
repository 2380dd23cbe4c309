"""Ready-made GPs on the convolutional kernel."""

from lit_pso.gp.conv.strategy import GridVariationalStrategy, PatchVariationalStrategy
from lit_pso.gp.model import SparseGP


class ConvolutionalGP(SparseGP):
    """A `SparseGP` whose kernel is a `ConvolutionalKernel` and whose points are patches.

    Example:
        >>> import torch
        >>> from lit_pso.gp.conv import ConvolutionalKernel, Patches
        >>> kernel, images = ConvolutionalKernel(Patches((1, 8, 8), size=3)), torch.rand(5, 64)
        >>> model = ConvolutionalGP(kernel, kernel.draw_points(images, 16).split(8), outputs=3)
        >>> model(images).variance.shape
        torch.Size([5, 3])
    """

    strategy = PatchVariationalStrategy


class GridGP(ConvolutionalGP):
    """A convolutional GP on the blocks that `grid_points` makes. Its points stay as they are."""

    strategy = GridVariationalStrategy

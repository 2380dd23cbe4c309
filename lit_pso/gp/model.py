"""A ready-made GP on the SOLVE-GP strategy."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.means import ConstantMean
from gpytorch.models import ApproximateGP
from torch import Tensor

from lit_pso.gp.blocks import BlockVariationalDistribution, Covariance
from lit_pso.gp.strategy import SolveVariationalStrategy

__all__ = ["SparseGP"]


class SparseGP(ApproximateGP):
    """A sparse variational GP with a constant mean, whose outputs share a kernel and its points.

    Args:
        kernel: Any GPyTorch kernel.
        points: The inducing points of each block: [Z] for SVGP, [Z, O] for SOLVE-GP.
        outputs: The number of latent functions C. With it, calling the model gives a multitask
            distribution of shape (N, C); without, one of shape (N,).
        covariance: The form of q's covariance, as in `BlockVariationalDistribution`.
        jitter: What is added to the diagonal of Kzz. By default GPyTorch's setting.

    Example:
        >>> from gpytorch.kernels import RBFKernel
        >>> model = SparseGP(RBFKernel(), torch.randn(16, 2).split(8), outputs=3)
        >>> model(torch.randn(5, 2)).mean.shape
        torch.Size([5, 3])
    """

    strategy: ClassVar[type[SolveVariationalStrategy]] = SolveVariationalStrategy

    def __init__(
        self,
        kernel: Kernel,
        points: Sequence[Tensor],
        outputs: int | None = None,
        covariance: Covariance | Sequence[Covariance] = "full",
        jitter: float | None = None,
    ) -> None:
        batch_shape = torch.Size([] if outputs is None else [outputs])
        q = BlockVariationalDistribution([len(block) for block in points], batch_shape, covariance)
        stacked = torch.cat(list(points))
        super().__init__(
            self.strategy(self, stacked, q, jitter_val=jitter, multitask=bool(outputs))
        )
        self.mean_module = ConstantMean(batch_shape=batch_shape)
        self.covar_module = kernel
        self.to(stacked)

    def forward(self, x: Tensor) -> MultivariateNormal:
        """Return the prior at x. Its mean has a row for each output; its covariance is shared."""
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))

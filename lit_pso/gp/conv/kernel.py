"""The convolutional kernel."""

import math
from collections.abc import Callable
from typing import Any

import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from lit_pso.core.collectives import ALONE, ProcessGroup
from lit_pso.core.precision import full_precision
from lit_pso.gp.conv import chunks, fused
from lit_pso.gp.conv.patches import Patches

_LOG2_E = 1 / math.log(2)
_FLAT = 0.05  # Added to a patch's squared norm, so that a flat patch has a direction near zero.


class ConvolutionalKernel(Kernel):
    """The covariance of f(x) = mean over patches p of w_p g(patch_p, position_p).

    The GP g has an RBF kernel on patches (van der Wilk et al., 2017), optionally times a kernel on
    positions (Dutordoir et al., 2020). Inputs are flattened images, with shape (N, C * H * W). The
    kernel has its own `outputscale`, so it needs no `ScaleKernel`.

    Args:
        patches: How images are cut up.
        position_kernel: Any GPyTorch kernel on (row, column) positions, which run from 0 to 1.
        spherical: Compare the patches' directions, and weigh each patch by its norm, as
            convolutional kernel networks do (Mairal, 2016). Strong edges then count most, where
            under the plain RBF they are far from everything.
        float32_sums: In a float64 model, take the sums over patches in float32, which the Triton
            kernels need. Kzz is not such a sum, and stays in float64.
        **kwargs: GPyTorch's, such as `lengthscale_prior`.

    Attributes:
        weights: The P learnt patch weights w, which start at 1.

    Example:
        >>> kernel = ConvolutionalKernel(Patches((1, 8, 8), size=3))
        >>> kernel(torch.rand(4, 64)).to_dense().shape
        torch.Size([4, 4])
    """

    has_lengthscale = True

    def __init__(
        self,
        patches: Patches,
        position_kernel: Kernel | None = None,
        spherical: bool = False,
        float32_sums: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.patches, self.position_kernel, self.spherical = patches, position_kernel, spherical
        self.float32_sums = float32_sums
        self.weights = nn.Parameter(torch.ones(patches.count))
        self.register_parameter("raw_outputscale", nn.Parameter(torch.zeros(())))
        self.register_constraint("raw_outputscale", Positive())
        self.outputscale = 1.0

    @property
    def is_stationary(self) -> bool:
        return False

    @property
    def outputscale(self) -> Tensor:
        """The variance of g."""
        return self.raw_outputscale_constraint.transform(self.raw_outputscale)

    @outputscale.setter
    def outputscale(self, value: Tensor | float) -> None:
        scale = torch.as_tensor(value).to(self.raw_outputscale)
        self.initialize(raw_outputscale=self.raw_outputscale_constraint.inverse_transform(scale))

    @full_precision
    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        if batch := torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2]):
            pairs = zip(x1.expand(*batch, -1, -1), x2.expand(*batch, -1, -1), strict=True)
            return torch.stack([self.forward(a, b, diag) for a, b in pairs])
        weights = self._pair_weights()
        if diag and (x1 is x2 or torch.equal(x1, x2)):
            return torch.cat([self._variance(part, weights) for part in self._parts(x1)])
        if diag:
            pairs = zip(x1.split(1), x2.split(1), strict=True)
            return torch.cat([self.forward(a, b)[0] for a, b in pairs])
        # Each patch of an image in x2 acts as an inducing point.
        left, (others, log_amplitudes) = self._left(x1), self.embed(x2)
        columns = [
            self._sum(fused.CrossSums.apply, left, self._right(points), weights) @ amplitudes
            for points, amplitudes in zip(others, log_amplitudes[..., 0].exp(), strict=True)
        ]
        return torch.stack(columns, 1)

    def embed(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The (B, P, D) patches as the RBF sees them, and the (B, P, 1) logs of their factors."""
        patches = self.patches(x)
        if not self.spherical:
            return patches, patches.new_zeros(*patches.shape[:2], 1)
        norms = (_squared_norms(patches) + _FLAT).sqrt()
        return patches / norms, norms.log()

    def draw_points(self, x: Tensor, count: int, process_group: ProcessGroup = ALONE) -> Tensor:
        """Inducing points from randomly chosen patches of these images, with their positions.

        Devices that draw the same random numbers each get those of their own images.
        """
        sizes = len(x), self.patches.count
        image, place = (torch.randint(n, (count,), device=x.device) for n in sizes)
        own = image % process_group.size == process_group.rank
        patches = self.embed(x[process_group.rank :: process_group.size])[0].detach()
        chosen = patches[image[own] // process_group.size, place[own]]
        return torch.cat([chosen, self.patches.positions[place[own]]], 1)

    @full_precision
    def inducing_covariance(self, points: Tensor, others: Tensor) -> Tensor:
        """Kzo, the covariance of g at two sets of inducing points."""
        by_position = self.position_covariance(points[:, -2:], others[:, -2:])
        return self.patch_covariance(points[:, :-2], others[:, :-2]) * by_position

    @full_precision
    def cross_covariance(self, points: Tensor, x: Tensor) -> Tensor:
        """Kzx, the (M, N) covariance of g at inducing points with f at images."""
        weights = self._weights_towards(points[:, -2:])
        left, right = self._left(x), self._right(points[:, :-2])
        return self._sum(fused.CrossSums.apply, left, right, weights).T

    @full_precision
    def grid_covariance(self, patches: Tensor, positions: Tensor, x: Tensor) -> Tensor:
        """Kzx for each of M patches at each of S positions, with shape (N, S, M)."""
        pooling = self._weights_towards(positions).T.contiguous()
        right = self._right(patches)
        lefts = map(self._left, self._parts(x))
        return torch.cat([self._sum(chunks.pooled_sums, left, right, pooling) for left in lefts])

    def patch_covariance(self, patches: Tensor, others: Tensor) -> Tensor:
        """The RBF factor of g's kernel, with the output scale."""
        squares = patches.square().sum(1, keepdim=True) + others.square().sum(1)
        exponents = torch.addmm(squares, patches, others.T, beta=-0.5) * self._precision
        return self.outputscale * exponents.exp()

    def position_covariance(self, positions: Tensor, others: Tensor) -> Tensor:
        """The position factor of g's kernel."""
        if self.position_kernel is None:
            return positions.new_ones(()).expand(len(positions), len(others))
        return self.position_kernel(positions, others).to_dense()

    @property
    def _precision(self) -> Tensor:
        return self.lengthscale.squeeze().square().reciprocal()

    def _sum(self, function: Callable[..., Tensor], *terms: Tensor) -> Tensor:
        """One of the sums in `fused`, in the chosen precision, with its result in the model's."""
        dtype = terms[0].dtype
        return function(*(t.float() if self.float32_sums else t for t in terms)).to(dtype)

    def _parts(self, x: Tensor) -> tuple[Tensor, ...]:
        """A few images at a time, so that their patches too are about the size of a chunk."""
        return x.split(
            max(1, 2 * chunks.chunk_size(x) // (self.patches.count * self.patches.features))
        )

    def _weights_towards(self, positions: Tensor) -> Tensor:
        """The (P, M) factors on the RBF values in Kxz."""
        scaled = self.outputscale * self.weights[:, None] / self.patches.count
        return scaled * self.position_covariance(self.patches.positions, positions)

    def _pair_weights(self) -> Tensor:
        """The (P, P) factors on the RBF values in Kxx."""
        return self._weights_towards(self.patches.positions) * self.weights / self.patches.count

    def _left(self, x: Tensor) -> Tensor:
        """Patches u with factors a, as [u, -|u|^2 / 2, 1, log a]. No parameter enters."""
        patches, log_amplitudes = self.embed(x)
        halves = -_squared_norms(patches) / 2
        return torch.cat([patches, halves, torch.ones_like(halves), log_amplitudes], -1)

    def _right(self, patches: Tensor) -> Tensor:
        """The rows whose products with `_left` are log2 of a exp(-|u - z|^2 / (2 l^2))."""
        halves = -_squared_norms(patches) / 2
        ones = torch.ones_like(halves)
        scaled = self._precision * torch.cat([patches, ones, halves], -1)
        return _LOG2_E * torch.cat([scaled, ones], -1)

    def _variance(self, x: Tensor, weights: Tensor) -> Tensor:
        patches, log_amplitudes = self.embed(x)
        own = -_squared_norms(patches) / 2
        if self.spherical:
            own = own + log_amplitudes / self._precision
        left = torch.cat([patches, own, torch.ones_like(own)], -1)
        return self._sum(fused.self_sums, left, _LOG2_E * self._precision, weights)


def _squared_norms(rows: Tensor) -> Tensor:
    """Unlike a square and a sum, this makes no tensor as large as the rows."""
    return torch.linalg.vector_norm(rows, dim=-1, keepdim=True).square()

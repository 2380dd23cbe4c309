"""Cutting images into patches."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lit_pso.core.errors import UserError, require_positive

_CONTRAST_FLOOR = 10 / 255**2  # Added to a patch's variance, for pixels in [0, 1].
_WHITENING_FLOOR = 0.2  # Added to the eigenvalues of the patches, as a share of their mean.


class Patches(nn.Module):
    """All the square patches of images, without padding: (B, C * H * W) to (B, P, D).

    Args:
        image_shape: An image's (channels, height, width).
        size: A patch's side, in pixels.
        stride: The step between patches, in pixels.
        normalise: Take each patch's mean away, and divide by its contrast.
        whiten: Decorrelate the patches' values, once `fit` has seen some images.
        in_pixels: Measure positions in pixels, and not as shares of the image.

    Attributes:
        grid: The rows and columns of patches.
        positions: Each patch's (row, column), by default from 0 to 1, with shape (P, 2).

    Example:
        >>> Patches((3, 32, 32), size=5)(torch.rand(2, 3 * 32 * 32)).shape
        torch.Size([2, 784, 75])
    """

    positions: Tensor
    mean: Tensor
    whitening: Tensor

    def __init__(
        self,
        image_shape: Sequence[int],
        size: int = 5,
        stride: int = 1,
        normalise: bool = False,
        whiten: bool = False,
        in_pixels: bool = False,
    ) -> None:
        super().__init__()
        require_positive(size=size, stride=stride)
        channels, height, width = self.image_shape = tuple(image_shape)
        if size > min(height, width):
            raise UserError(f"Patches of side {size} do not fit in {height} x {width} pixels.")
        self.size, self.stride, self.normalise, self.whiten = size, stride, normalise, whiten
        self.grid = (height - size) // stride + 1, (width - size) // stride + 1
        self.count, self.features = math.prod(self.grid), channels * size**2
        axes = [
            torch.linspace(0, stride * (length - 1) if in_pixels else 1, length)
            for length in self.grid
        ]
        self.register_buffer("positions", torch.cartesian_prod(*axes))
        self.register_buffer("mean", torch.zeros(self.features))
        self.register_buffer("whitening", torch.eye(self.features))

    def forward(self, images: Tensor) -> Tensor:
        patches = self._cut(images)
        return (patches - self.mean) @ self.whitening if self.whiten else patches

    @torch.no_grad()
    def fit(self, images: Tensor) -> None:
        """Find the ZCA whitening under which these images' patches have unit mean square norm."""
        patches = self._cut(images).flatten(0, 1).double()
        values, vectors = torch.linalg.eigh(patches.T.cov(correction=0).reshape(self.features, -1))
        softened = values + _WHITENING_FLOOR * values.mean() + 1e-12
        norm = (values / softened).sum().clamp_min(1e-12).sqrt()
        self.mean.copy_(patches.mean(0))
        self.whitening.copy_(vectors / softened.sqrt() @ vectors.T / norm)

    def _cut(self, images: Tensor) -> Tensor:
        images = images.reshape(-1, *self.image_shape)
        windows = images.unfold(2, self.size, self.stride).unfold(3, self.size, self.stride)
        patches = windows.permute(0, 2, 3, 1, 4, 5).reshape(len(images), self.count, self.features)
        if not self.normalise:
            return patches
        centred = patches - patches.mean(-1, keepdim=True)
        return centred * (centred.square().mean(-1, keepdim=True) + _CONTRAST_FLOOR).rsqrt()

"""CIFAR-10's images against blurred ones, as an example of a ratio on images."""

from pathlib import Path

import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor

from datamodules.cifar import CIFAR10
from lit_pso.core.errors import require_positive
from lit_pso.data import Schema, TwoSamples


class BlurredCIFAR10(TwoSamples):
    """Half of CIFAR-10's training images as the numerator, and the rest blurred as the denominator.

    Args:
        root: As for `CIFAR10`.
        blur: The standard deviation of the Gaussian blur, in pixels.
        batch_size: Training images of each side in a batch on each device.
        eval_batch_size: Images in a batch on each device outside training.
        seed: Fixes the split.
    """

    frozen = TwoSamples.frozen | {"blur"}
    fractions = 0.04, 0.1

    def __init__(
        self,
        root: Path = Path("data"),
        blur: float = 0.5,
        batch_size: int = 32,
        eval_batch_size: int = 250,
        seed: int = 0,
    ) -> None:
        super().__init__(batch_size, eval_batch_size, seed)
        require_positive(blur=blur)
        self.root, self.blur = self.locate("root", root), blur

    def make_schema(self) -> Schema:
        return Schema([], image_shape=[3, 32, 32])

    def read(self) -> tuple[Tensor, Tensor]:
        clean, others = CIFAR10(self.root).read().pixels.chunk(2)
        blurred = gaussian_filter(others.numpy(), self.blur, output="float32", axes=(2, 3))
        return clean, torch.from_numpy(blurred).round_().byte()

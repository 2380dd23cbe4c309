"""A plain convolutional network, as the peer of the deep kernel GP.

It has the same widths, whitening, optimiser, schedule, augmentation and calibration.
"""

import math
from collections.abc import Sequence

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.functional import conv2d, max_pool2d, nll_loss, normalize
from torch.optim import Adam, Optimizer

from lit_pso.core.optim import JointOptimizer, warmup_linear
from lit_pso.data import Batch, Schema
from lit_pso.gp.conv import LayerStack
from lit_pso.gp.conv.muon import SphericalMuon, usual_rate
from lit_pso.modules.gp.image import ImageGP
from lit_pso.nets.augmenting import augmented

WIDTHS, POOLS = (32, 64, 64, 128, 128, 256), (2, 1, 2, 1, 2, 1)


class Block(nn.Module):
    """A convolution with filters of unit length, max pooling, batch norm and a ReLU."""

    def __init__(self, before: int, after: int, pool: int) -> None:
        super().__init__()
        self.filters = nn.Parameter(normalize(torch.randn(after, 9 * before)))
        self.pool, self.norm = pool, nn.BatchNorm2d(after, affine=False)

    def forward(self, x: Tensor) -> Tensor:
        x = conv2d(x, self.filters.unflatten(1, (3, 3, -1)).permute(0, 3, 1, 2), padding=1)
        return self.norm(max_pool2d(x, self.pool) if self.pool > 1 else x).relu_()


class ConvNet(ImageGP):
    """Six blocks, averaged over the image, and a linear layer."""

    def __init__(self, epochs: int = 10, mirror: bool = True) -> None:
        super().__init__()
        self.steps, self.epochs, self.mirror = 10**9, epochs, mirror

    def build(self, schema: Schema) -> None:
        super().build(schema)
        self.whitening = LayerStack(schema.image_shape, [])
        before: Sequence[int] = schema.image_shape[0], *WIDTHS
        self.blocks = nn.Sequential(*map(Block, before, WIDTHS, POOLS))
        self.head = nn.Sequential(
            nn.BatchNorm1d(WIDTHS[-1], affine=False), nn.Linear(WIDTHS[-1], len(self.classes))
        )

    def initialise(self, train: Batch) -> None:
        self.whitening.fit(self.sample_images())

    def log_probs(self, x: Tensor | ArrayLike) -> Tensor:
        features = self.blocks(self.whitening(self.pixels(x))).mean((2, 3))
        return (self.head(features) / 2).log_softmax(1)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        assert batch.y is not None
        return nll_loss(self.log_probs(augmented(self.pixels(batch.x), self.mirror)), batch.y)

    def make_optimizer(self, parameters: list[nn.Parameter]) -> Optimizer:
        head = Adam(self.head.parameters(), 0.02, betas=(0.9, 0.99), fused=True)
        rate = usual_rate(self.progress.steps)
        return JointOptimizer(head, SphericalMuon(self.blocks.parameters(), rate))

    def lr_factor(self, done: float) -> float:
        return warmup_linear(done)

    def validation_interval(self, steps: int) -> int:
        return math.ceil(steps / 4)

    def calibrate(self, val: Batch) -> None:
        self.fit_temperature(val)

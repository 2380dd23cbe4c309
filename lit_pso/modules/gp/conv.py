"""A one-layer convolutional GP, fitted in closed form."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from gpytorch.kernels import RBFKernel
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import cross_entropy

from lit_pso.core.errors import require_positive
from lit_pso.core.progress import tracked
from lit_pso.core.solvers import improve_centres
from lit_pso.data import Batch, Schema
from lit_pso.gp import SoftmaxLikelihood
from lit_pso.gp.calibration import temperature, variance_scale
from lit_pso.gp.conv import ConvolutionalKernel, Patches
from lit_pso.gp.conv.model import GridGP
from lit_pso.gp.conv.normal_equations import NormalEquations
from lit_pso.gp.conv.strategy import grid_points
from lit_pso.modules.gp.image import ImageGP

_SAMPLE_IMAGES = 256  # Images that the whitening, and each k-means step, look at.
_CALIBRATION_IMAGES = 2000
_KMEANS_STEPS, _PATCHES_PER_CENTRE = 10, 50
_JITTER = 1e-4
_CHUNK = 250  # Held-out images that go through the kernel at once.


class ConvGP(ImageGP):
    """SOLVE-GP regression on the labels, with k-means patches repeated on a grid of positions.

    Each position is one block of orthogonal inducing points. One pass over the images gives q in
    closed form, and validation images choose the noise and calibrate the confidence.

    Args:
        patches: The number M of inducing patches.
        grid: The positions along each side, so there are M grid^2 inducing points. Memory grows as
            the square of that number. 1 leaves the position kernel out.
        patch_size: A patch's side, in pixels.
        stride: The step between patches, in pixels.
        whiten: Normalise each patch's contrast, and whiten the patches.
        spherical: Compare the patches' directions, and weigh each by its norm.
        lengthscale: That of the RBF kernel on patches.
        position_lengthscale: That of the RBF kernel on positions, as a share of the image's side.
        noises: The noise variances to choose among, in units of the variance of g.

    Attributes:
        variance_scale: The calibration's factor on the kernel and the noise together, which
            changes the posterior's variances and not its mean.
    """

    adjustable = frozenset({"noises"})
    charts: ClassVar = {name: ImageGP.charts[name] for name in ("Fit", "Calibration")}
    variance_scale: Tensor

    def __init__(
        self,
        patches: int = 2560,
        grid: int = 4,
        patch_size: int = 5,
        stride: int = 1,
        whiten: bool = True,
        spherical: bool = True,
        lengthscale: float = 0.6,
        position_lengthscale: float = 0.2,
        noises: Sequence[float] = (3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5),
    ) -> None:
        super().__init__()
        require_positive(patches=patches, grid=grid, noises=min(noises, default=0))
        require_positive(lengthscale=lengthscale, position_lengthscale=position_lengthscale)
        self.patches, self.grid, self.noises = patches, grid, sorted(noises, reverse=True)
        self.patch_size, self.stride = patch_size, stride
        self.whiten, self.spherical = whiten, spherical
        self.lengthscale, self.position_lengthscale = lengthscale, position_lengthscale

    def build(self, schema: Schema) -> None:
        super().build(schema)
        cut = Patches(schema.image_shape, self.patch_size, self.stride, self.whiten, self.whiten)
        by_position = RBFKernel().initialize(lengthscale=self.position_lengthscale)
        kernel = ConvolutionalKernel(cut, by_position if self.grid > 1 else None, self.spherical)
        kernel.lengthscale = self.lengthscale
        points = grid_points(torch.zeros(self.patches, cut.features), self.grid)
        self.gp = GridGP(kernel, points, len(self.classes), "shared", _JITTER)
        self.likelihood = SoftmaxLikelihood(len(self.classes))
        self.register_buffer("variance_scale", torch.ones(()))
        self.gp.requires_grad_(False)  # A frozen prior is factorised only once.
        self._sums: NormalEquations | None = None

    def posterior(self, images: Tensor | ArrayLike) -> tuple[Tensor, Tensor]:
        """The (N, classes) posterior mean and variance of the latent functions."""
        mean, variance = self.marginals(self.flattened(images))
        return mean, self.variance_scale * variance

    def log_probs(self, x: Tensor | ArrayLike) -> Tensor:
        return self.likelihood.log_probs(*self.posterior(x))

    def warm_start(self, train: Batch, val: Batch) -> None:
        """Whiten the patches, and place the inducing ones by minibatch k-means."""
        kernel, images = self.gp.covar_module, self.flattened(train.x[:_SAMPLE_IMAGES])
        kernel.patches.fit(images)
        centres = kernel.draw_points(images, self.patches)[:, :-2]
        for _ in tracked(range(_KMEANS_STEPS), "inducing points"):
            chosen = train.x[torch.randperm(len(train), device="cpu")[:_SAMPLE_IMAGES]]
            count = _PATCHES_PER_CENTRE * self.patches
            sample = kernel.draw_points(self.flattened(chosen), count, self.process_group)
            centres = improve_centres(centres, sample[:, :-2], self.spherical, self.process_group)
        points = torch.cat(grid_points(centres, self.grid))
        self.gp.variational_strategy.inducing_points.copy_(points)

    def on_train_start(self) -> None:
        super().on_train_start()
        self._sums = NormalEquations.zeros(self.gp.variational_strategy.q)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        assert self._sums
        assert batch.y is not None
        features = self.gp.variational_strategy.features(self.flattened(batch.x))
        self._sums.add(features, self.likelihood.regression_targets(batch.y))
        return self.no_loss()

    def calibrate(self, val: Batch) -> None:
        """Set q from the images so far. The devices share out the held-out ones and the blocks."""
        assert self._sums
        for own in self._sums:  # In place, since they may fill most of the memory.
            self.process_group.all_reduce(own)
        held_out = val[:_CALIBRATION_IMAGES].to(self.device)
        assert held_out.y is not None
        noises = self.noises if self.progress.finished else self.noises[:1]
        noise, means = self._best_mean(self._sums, noises, held_out)
        roots = self._sums.roots(noise, self.process_group)
        blocks = self.gp.variational_strategy.q.blocks
        for block, mean, root in zip(blocks, means, roots, strict=True):
            block.mean.copy_(mean)
            block.root.copy_(root)
        if self.process_group.rank:  # The first device carries the total.
            for own in self._sums:
                own.zero_()
        mean, variance = self.process_group.map(self._marginals, held_out.x, _CHUNK).unbind(1)
        errors = self.likelihood.regression_targets(held_out.y) - mean
        self.variance_scale.copy_(variance_scale(errors, variance + noise).mean())
        log_probs = self.likelihood.log_probs(mean, self.variance_scale * variance)
        self.temperature.copy_(temperature(log_probs, held_out.y))

    def teardown(self, stage: str) -> None:
        self._sums = None

    def _best_mean(
        self, sums: NormalEquations, noises: Sequence[float], held_out: Batch
    ) -> tuple[float, Tensor]:
        """Lower the noise for as long as held-out images like it, and give it with its mean."""
        assert held_out.y is not None
        features = [
            self.gp.variational_strategy.features(self.flattened(x))
            for x in self.process_group.share(held_out.x).split(_CHUNK)
        ]
        least, best = math.inf, (noises[0], torch.zeros_like(sums.correlation))
        for noise in noises:
            mean = sums.mean(noise, best[1], self.process_group)
            scores = torch.cat([(part @ mean.mT).sum(0) for part in features])
            scores = self.process_group.gather(scores, len(held_out)).log_softmax(1)
            loss = cross_entropy(scores / temperature(scores, held_out.y), held_out.y)
            if not float(self.process_group.broadcast(loss)) < least:
                break
            least, best = float(loss), (noise, mean)
        return best

    def _marginals(self, images: Tensor) -> Tensor:
        return torch.stack(self.marginals(self.flattened(images)), 1)

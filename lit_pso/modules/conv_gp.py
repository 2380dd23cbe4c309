"""A one-layer convolutional GP, fitted in closed form."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from gpytorch.kernels import RBFKernel
from numpy.typing import ArrayLike
from torch import Tensor

from lit_pso.core.errors import require_positive
from lit_pso.core.solvers import improve_centres
from lit_pso.data import Batch, Schema
from lit_pso.gp import SoftmaxLikelihood
from lit_pso.gp.calibration import temperature, variance_scale
from lit_pso.gp.conv import ConvolutionalKernel, Patches
from lit_pso.gp.conv.model import GridGP
from lit_pso.gp.conv.normal_equations import NormalEquations
from lit_pso.gp.conv.strategy import grid_points
from lit_pso.modules.image_gp import ImageGP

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
        # A frozen prior is factorised only once. DDP wants some parameter left that is not frozen.
        self.gp.requires_grad_(False).variational_strategy.q.requires_grad_(True)

    def initialise(self, train: Batch) -> None:
        kernel, sample = self.gp.covar_module, self.flattened(train.x[:_SAMPLE_IMAGES])
        kernel.patches.fit(sample)
        self._place(kernel.draw_points(sample, self.patches)[:, :-2])

    def posterior(self, images: Tensor | ArrayLike) -> tuple[Tensor, Tensor]:
        """The (N, classes) posterior mean and variance of the latent functions."""
        mean, variance = self.marginals(self.flattened(images))
        return mean, self.variance_scale * variance

    def log_probs(self, x: Tensor | ArrayLike) -> Tensor:
        return self.likelihood.log_probs(*self.posterior(x))

    def phases(self) -> list[Phase]:
        """One phase, since there is nothing to validate until it has seen some images."""
        train = self.data.split("train")
        fit = _ClosedForm(self, self.data.split("val")[:_CALIBRATION_IMAGES].to(self.device))
        batches = math.ceil(self.data.train_rows / (self.data.batch_size * self.trainer.world_size))

        def step(batch: Batch, index: int) -> None:
            if index < _KMEANS_STEPS:
                self._improve_patches(train.x)
            elif index < _KMEANS_STEPS + batches:
                fit.add(batch)  # Ordered batches wrap around, so these steps see each image once.
            else:
                fit.solve(self.noises[index - _KMEANS_STEPS - batches])

        steps = _KMEANS_STEPS + batches + len(self.noises)
        options: dict[str, Any] = {"ordered": True, "shared_noise": True, "state": fit.state}
        return [
            Phase("closed form", steps, step, settle=fit.settle, gather=fit.sums.gather, **options)
        ]

    def _improve_patches(self, images: Tensor) -> None:
        chosen = self.flattened(images[torch.randperm(len(images), device="cpu")[:_SAMPLE_IMAGES]])
        count = _PATCHES_PER_CENTRE * self.patches
        sample = self.gp.covar_module.draw_points(chosen, count, self.team)
        centres = self.gp.variational_strategy.point_blocks[0][:, :-2]
        self._place(improve_centres(centres, sample[:, :-2], self.spherical, self.team))

    def _place(self, patches: Tensor) -> None:
        self.gp.variational_strategy.inducing_points.copy_(
            torch.cat(grid_points(patches, self.grid))
        )


class _ClosedForm:
    """The sums of a `ConvGP`'s pass, and the q that follows from them.

    The devices share out the images, held-out ones too, and the blocks of the solve.
    """

    def __init__(self, model: ConvGP, held_out: Batch) -> None:
        assert held_out.y is not None
        self.model, self.strategy = model, model.gp.variational_strategy
        self.team, self.images, self.labels = model.team, held_out.x, held_out.y
        self.sums = ShardedSums(
            lambda: NormalEquations.zeros(self.strategy.q), self.team, model.device
        )
        self.state = self.sums.state
        self.state["best"] = None
        self._features: list[Tensor] = []

    def add(self, batch: Batch) -> None:
        """Count a batch in."""
        assert batch.y is not None
        sums = NormalEquations(*self.sums.own())
        features = self.strategy.features(self.model.flattened(batch.x))
        sums.add(features, self.model.likelihood.regression_targets(batch.y))
        self.state["best"] = None

    def solve(self, noise: float) -> None:
        """Find the mean for one noise variance, and keep it if held-out images like it best."""
        sums, best = NormalEquations(*self.sums.total()), self.state["best"]
        if best and best["passed"]:
            return
        start = best["mean"].to(sums.gram) if best else torch.zeros_like(sums.correlation)
        mean = sums.mean(noise, start, self.team)
        self._features = self._features or [
            self.strategy.features(self.model.flattened(x))
            for x in self.team.share(self.images).split(_CHUNK)
        ]
        scores = torch.cat([(part @ mean.mT).sum(0) for part in self._features])
        scores = self.team.gather(scores, len(self.images)).log_softmax(1)
        tempered = (scores / temperature(scores, self.labels)).log_softmax(1)
        score = float(self.team.broadcast(tempered.gather(1, self.labels[:, None]).mean()))
        if best and score <= best["score"]:
            best["passed"] = True  # Less noise would only overfit more.
        else:
            self.state["best"] = {"score": score, "noise": noise, "mean": mean, "passed": False}

    def settle(self) -> None:
        """Set q from the images so far, and calibrate."""
        if self.state["sums"] is None:
            return
        model, best = self.model, self.state["best"]
        if best is None:
            self.solve(model.noises[0])
            best, self.state["best"] = self.state["best"], None
        roots = NormalEquations(*self.sums.total()).roots(best["noise"], self.team)
        for block, mean, root in zip(self.strategy.q.blocks, best["mean"], roots, strict=True):
            block.mean.copy_(mean)
            block.root.copy_(root)
        self._features = []
        mean, variance = self.team.map(self._marginals, self.images, _CHUNK).unbind(1)
        errors = model.likelihood.regression_targets(self.labels) - mean
        model.variance_scale.copy_(variance_scale(errors, variance + best["noise"]).mean())
        log_probs = model.likelihood.log_probs(mean, model.variance_scale * variance)
        model.temperature.copy_(temperature(log_probs, self.labels))

    def _marginals(self, images: Tensor) -> Tensor:
        return torch.stack(self.model.marginals(self.model.flattened(images)), 1)

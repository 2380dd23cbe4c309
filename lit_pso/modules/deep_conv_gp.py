"""Convolutional GPs of any depth, trained on the ELBO."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from gpytorch.kernels import MaternKernel
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_pso import gp
from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.phase import Phase, warmup_cosine
from lit_pso.core.seeding import generator
from lit_pso.core.solvers import improve_centres
from lit_pso.core.spec import as_factory
from lit_pso.data import Batch, Schema
from lit_pso.gp import SoftmaxLikelihood
from lit_pso.gp.blocks import Covariance
from lit_pso.gp.conv import ConvolutionalGP, ConvolutionalKernel, HiddenLayer, Patches
from lit_pso.gp.natural import natural_and_adam
from lit_pso.modules.image_gp import ImageGP

_SAMPLE_IMAGES = 256  # Images that each layer's starting values come from.
_CALIBRATION_IMAGES = 1000
_KMEANS_STEPS, _PATCHES_PER_CENTRE = 10, 20


class DeepConvGP(ImageGP):
    """Hidden convolutional GP layers, then a convolutional GP, each a SOLVE-GP.

    Training is doubly stochastic (Salimbeni and Deisenroth, 2017), with one draw of the hidden
    layers for each image. With no hidden layers, this is the one-layer model.

    Args:
        patch_sizes: The side of each layer's patches, in pixels.
        strides: The step between each layer's patches.
        channels: The channels that each hidden layer gives; one fewer than there are layers.
        inducing: Each layer's blocks of inducing patches: [M] is SVGP, and [M, M] is SOLVE-GP.
        lengthscales: Where each layer's RBF on patches starts.
        outputscales: Where each layer's variance starts.
        position_lengthscale: Where the last layer's Matern 3/2 kernel on positions starts, as a
            share of its input's side. None leaves that kernel out.
        hidden_mean: A hidden layer's mean copies its patch's centre pixel, or projects the patch
            on its principal components.
        whiten: Whiten the last layer's patches and compare their directions. Where they are
            pixels, normalise their contrast first.
        covariance: The form of the last layer's q: "full" for each class, or "shared".
        likelihood: Makes the likelihood, given the number of classes.
        steps: Gradient steps.
        validate_every: Steps between validations.
        lr: Adam's learning rate.
        natural_lr: The size of natural-gradient steps on the last layer's q. None is Adam.
        decay_every: Quarter the rate after every so many steps. None takes a cosine decay.
        test_samples: Draws of the hidden layers that a prediction averages. They are fixed, and the
            same for every image.
        calibrate: Fit a temperature on validation images.
    """

    adjustable = frozenset(
        {
            "steps",
            "validate_every",
            "lr",
            "natural_lr",
            "decay_every",
            "test_samples",
            "lr_scheduler",
        }
    )
    mean_image: Tensor

    def __init__(
        self,
        patch_sizes: Sequence[int] = (4, 3),
        strides: Sequence[int] = (2, 1),
        channels: Sequence[int] = (12,),
        inducing: Sequence[Sequence[int]] = ((32, 32), (192, 192)),
        lengthscales: Sequence[float] = (1.5, 0.8),
        outputscales: Sequence[float] = (1e-4, 200.0),
        position_lengthscale: float | None = 0.5,
        hidden_mean: Literal["centre", "pca"] = "pca",
        whiten: bool = True,
        covariance: Covariance = "shared",
        likelihood: Callable[[int], gp.ClassLikelihood] = SoftmaxLikelihood,
        steps: int = 5600,
        validate_every: int = 1400,
        lr: float = 0.005,
        natural_lr: float | None = 0.03,
        decay_every: int | None = None,
        test_samples: int = 1,
        calibrate: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        layers = patch_sizes, strides, inducing, lengthscales, outputscales, [*channels, 0]
        if len({len(setting) for setting in layers}) > 1:
            raise UserError(
                "patch_sizes, strides, inducing, lengthscales and outputscales need an entry for "
                "each layer, and channels one for each hidden layer."
            )
        require_positive(steps=steps, validate_every=validate_every, test_samples=test_samples)
        require_positive(lr=lr, natural_lr=natural_lr, decay_every=decay_every)
        self._layers, self._make_likelihood = (
            list(zip(*layers, strict=True)),
            as_factory(likelihood),
        )
        self.position_lengthscale, self.hidden_mean = position_lengthscale, hidden_mean
        self.whiten, self.covariance = whiten, covariance
        self.steps, self.validate_every = steps, validate_every
        self.lr, self.natural_lr, self.decay_every = lr, natural_lr, decay_every
        self.test_samples, self.calibrate = test_samples, calibrate

    def build(self, schema: Schema) -> None:
        super().build(schema)
        shape: Sequence[int] = schema.image_shape
        self.register_buffer("mean_image", torch.zeros(math.prod(shape)))
        self.hidden: Any = nn.ModuleList()
        for size, stride, blocks, lengthscale, outputscale, channels in self._layers[:-1]:
            layer = HiddenLayer(Patches(shape, size, stride), channels, blocks)
            layer.gp.covar_module.initialize(outputscale=outputscale)
            layer.gp.covar_module.base_kernel.initialize(lengthscale=lengthscale)
            layer.gp.mean_module.requires_grad_(False)
            layer.gp.variational_strategy.jitter_val = 1e-4 * outputscale
            self.hidden.append(layer)
            shape = layer.output_shape
        size, stride, blocks, lengthscale, outputscale, _ = self._layers[-1]
        by_position = None
        if self.position_lengthscale:
            by_position = MaternKernel(nu=1.5).initialize(lengthscale=self.position_lengthscale)
        cut = Patches(shape, size, stride, self.whiten and not self.hidden, self.whiten)
        kernel = ConvolutionalKernel(cut, by_position, spherical=self.whiten)
        kernel.lengthscale, kernel.outputscale = lengthscale, outputscale
        self.likelihood = self.class_likelihood(self._make_likelihood)
        points = torch.zeros(sum(blocks), cut.features + 2).split(list(blocks))
        if (outputs := self.likelihood.outputs) is None:
            raise UserError("Choose a likelihood with a function for each class, such as softmax.")
        self.gp = ConvolutionalGP(kernel, points, outputs, self.covariance, 1e-4 * outputscale)

    def initialise(self, train: Batch) -> None:
        if not self.whiten:
            white = 1 if train.x.is_floating_point() else 255
            self.mean_image.copy_(train.x.flatten(1).sum(0) / (white * len(train)))

    def features(self, images: Tensor | ArrayLike, noise: torch.Generator | None = None) -> Tensor:
        """One draw of the last layer's inputs."""
        x = self.flattened(images) - self.mean_image
        for layer in self.hidden:
            x = layer(x, noise)
        return x

    def log_probs(self, x: Tensor | ArrayLike) -> Tensor:
        draws = range(self.test_samples if self.hidden else 1)
        inputs = (self.features(x, generator("prediction", draw)) for draw in draws)
        each = torch.stack([self.likelihood.log_probs(*self.marginals(h)) for h in inputs])
        return each.logsumexp(0) - math.log(len(draws))

    def phases(self) -> list[Phase]:
        train, rows = self.data.split("train"), self.data.train_rows

        @torch.no_grad()
        def place(batch: Batch, index: int) -> None:
            self._place(index, self.flattened(train.x[:_SAMPLE_IMAGES]) - self.mean_image)

        def calibrate() -> None:
            if self.calibrate:
                self.recalibrate(self.data.split("val")[:_CALIBRATION_IMAGES].to(self.device))

        def step(batch: Batch, index: int) -> Tensor:
            assert batch.y is not None
            fit = self.likelihood.expected(batch.y, *self.marginals(self.features(batch.x))).mean()
            layers = self.gp.variational_strategy, *self.hidden
            elbo = fit - sum(layer.kl_divergence() for layer in layers) / rows
            self.report({"elbo": elbo.detach()})
            return -elbo

        def optimizers() -> list[Optimizer]:
            learnt = [parameter for parameter in self.parameters() if parameter.requires_grad]
            q = self.gp.variational_strategy.q
            return natural_and_adam(learnt, q, rows, self.lr, self.natural_lr)

        def schedule(done: float) -> float:
            if self.decay_every is None:
                return warmup_cosine(done)
            return 0.25 ** (done * self.steps // self.decay_every)

        placing = Phase("inducing points", len(self._layers), place, shared_noise=True)
        learning = Phase(
            "gradient steps",
            self.steps,
            step,
            optimizers,
            schedule,
            round_steps=self.validate_every,
            settle=calibrate,
            keep_best=True,
        )
        return [placing, learning]

    def _place(self, depth: int, x: Tensor) -> None:
        """Start one layer from k-means patches of what the layers before it give."""
        for layer in self.hidden[:depth]:
            x = layer(x)
        if depth < len(self.hidden):
            layer = self.hidden[depth]
            if self.hidden_mean == "pca":
                layer.fit_mean(x)
            points, pool = layer.gp.variational_strategy.inducing_points, layer.patches(x)
            points.copy_(_centres(pool.flatten(0, 1), len(points), spherical=False))
        else:
            kernel, points = self.gp.covar_module, self.gp.variational_strategy.inducing_points
            kernel.patches.fit(x)
            points.copy_(kernel.draw_points(x, len(points)))
            points[:, :-2] = _centres(kernel.embed(x)[0].flatten(0, 1), len(points), self.whiten)


def _centres(patches: Tensor, count: int, spherical: bool) -> Tensor:
    chosen = torch.randint(len(patches), (_PATCHES_PER_CENTRE * count,), device=patches.device)
    sample = patches[chosen]
    centres = sample[:count]
    for _ in range(_KMEANS_STEPS):
        centres = improve_centres(centres, sample, spherical)
    return centres

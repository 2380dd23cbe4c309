"""What the GPs on images share."""

from numpy.typing import ArrayLike
from torch import Tensor

from lit_pso.core.errors import UserError
from lit_pso.data import Schema
from lit_pso.gp.conv import ConvolutionalGP
from lit_pso.modules.classifier import Classifier


class ImageGP(Classifier):
    """A classifier whose last layer is a convolutional GP.

    Attributes:
        gp: That layer, a GPyTorch model.
    """

    needs_full_precision = True
    batch_keys = "image", "label"
    gp: ConvolutionalGP

    def build(self, schema: Schema) -> None:
        if not schema.image_shape:
            raise UserError(
                "A convolutional GP needs images. Use datamodules.Images or datamodules.CIFAR10."
            )
        super().build(schema)

    def flattened(self, images: Tensor | ArrayLike) -> Tensor:
        """(N, C, H, W) images, as bytes or as floats in [0, 1], in the form that kernels take."""
        return self.pixels(images).flatten(1)

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The (N, classes) mean and variance of the last layer's functions, at its inputs."""
        strategy = self.gp.variational_strategy
        projection = strategy.project(x)
        return strategy.q.function_mean(projection).T, strategy.q.function_variance(projection).T

"""Features of images, learnt without labels and scored by classifiers."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchmetrics import Metric

from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.optim import descend
from lit_pso.core.spec import as_factory
from lit_pso.core.waits import without_waits
from lit_pso.data import Batch, Schema, Standardiser
from lit_pso.data.scaling import PixelScaling
from lit_pso.metrics import RowMean
from lit_pso.modules.base import BaseModule
from lit_pso.modules.classifier import Classifying
from lit_pso.modules.optimizer import AdamW
from lit_pso.nets import Encoder, RandomFilters, Sketch
from lit_pso.nets.augmenting import augmented
from lit_pso.nets.encoder import as_encoder

_VALIDATIONS = 5
_SAMPLE_ROWS = 4096
_CLASSIFIER_ROWS = 256  # In a step.


class _Probe(nn.Module):
    """A classifier with one hidden layer of 200 units, on standardised features."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.scaling = Standardiser(features)
        self.hidden, self.output = nn.Linear(features, 200), nn.Linear(200, classes)

    def restart(self, features: Tensor) -> None:
        """Forget all training, and standardise by these rows."""
        self.scaling.fit(features)
        # A unit that is almost never active would be blown up where it is.
        self.scaling.std.clamp_(min=0.3 * features.std(0, correction=0).mean())
        self.hidden.reset_parameters()
        self.output.reset_parameters()

    def forward(self, features: Tensor) -> Tensor:
        scaled = self.scaling(features.detach()).to(self.hidden.weight.dtype)
        return self.output(self.hidden(scaled).relu())


class Representation(Classifying, BaseModule):
    """An encoder whose code is trained to hold information about a fixed sketch of the image.

    A subclass gives the loss. Labels reach only the classifiers that score each layer. Those are
    trained alongside, to show progress, and then afresh on the frozen encoder. The model's own
    predictions, and `accuracy`, are those of the code's classifier.

    Args:
        encoder: A network from images to codes, or what makes one given the images' shape.
        sketch: Makes the sketch, given the images' shape.
        mirror: Show the encoder half of the images flipped, and the sketch none.
        steps: The encoder's gradient steps at most. With 0 it stays untrained, as a baseline.
        epochs: Its passes over the training images at most.
        lr: Its peak learning rate.
        classifier_epochs: The classifiers' passes over the frozen features.
    """

    adjustable = frozenset({"lr", "classifier_epochs", "lr_scheduler"})
    batch_keys = "image", "label"
    lr: float
    monitor = "val/accuracy"
    charts: ClassVar = {"Fit": {"accuracy by layer": ["val/accuracy"]}}

    def __init__(
        self,
        encoder: Callable[[Sequence[int]], Encoder] = Encoder,
        sketch: Callable[[Sequence[int]], Sketch] = RandomFilters,
        mirror: bool = False,
        steps: int = 1000,
        epochs: int = 100,
        lr: float = 0.002,
        classifier_epochs: int = 12,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_positive(epochs=epochs, lr=lr, classifier_epochs=classifier_epochs)
        self._make_encoder, self._make_sketch, self.mirror = (
            as_factory(encoder),
            as_factory(sketch),
            mirror,
        )
        self.steps, self.epochs, self.lr = steps, epochs, lr
        self.classifier_epochs = classifier_epochs

    @abstractmethod
    def information_loss(self, codes: Tensor, sketches: Tensor) -> Tensor:
        """A loss whose descent raises the information, given the rows of this device."""

    def build(self, schema: Schema) -> None:
        if not schema.image_shape:
            raise UserError("An encoder needs images, from datamodules.Images or a CIFAR.")
        self.build_classes()
        self.encoder = as_encoder(self._make_encoder(schema.image_shape), schema.image_shape)
        self.sketch = self._make_sketch(schema.image_shape)
        widths = self.encoder.widths | {"sketch": self.sketch.size}
        self.probes = nn.ModuleDict({k: _Probe(n, len(self.classes)) for k, n in widths.items()})
        if not self.steps:
            self.requires_grad_(False)

    def initialise(self, train: Batch) -> None:
        if min(len(train) // self.trainer.world_size, self.data.batch_size) < 2:
            raise UserError("Information is measured across a batch. Raise --data.batch_size.")
        self.sketch.fit(self._centred(train.x[:_SAMPLE_ROWS]))

    def features(self, images: Tensor | ArrayLike) -> dict[str, Tensor]:
        """The layers `conv`, `hidden` and `code`, and the `sketch`, of (N, C, H, W) images."""
        x = self._centred(images)
        return {**self.encoder(x), "sketch": self.sketch(x)}

    def log_probs(self, x: Tensor | ArrayLike) -> Tensor:
        return self.probes["code"](self._code(x)).double().log_softmax(1)

    def predict(self, x: Tensor) -> dict[str, Tensor | list[str]]:
        codes = self._code(x).double()
        return super().predict(x) | {f"code_{i}": column for i, column in enumerate(codes.T)}

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        if not self.steps:
            return self.no_loss()
        x = self._centred(batch.x)
        features = {**self.encoder(augmented(x, self.mirror)), "sketch": self.sketch(x)}
        codes, sketches = features["code"].to(x), features["sketch"].to(x)
        # Information ignores the code's scale, so errors in its gradient must not move that.
        codes = (codes - codes.mean(0)) / (codes.var(0) + 1e-12).sqrt()
        losses = self._probe_losses(features, batch.y)
        self.report({f"cross_entropy_{name}": loss.detach() for name, loss in losses.items()})
        with without_waits():
            return self.information_loss(codes, sketches) + sum(losses.values())

    def make_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return AdamW(parameters, self.lr, weight_decay=0.05)

    def own_steps(self, per_epoch: int) -> int:
        return super().own_steps(per_epoch) if self.steps else 1

    def validation_interval(self, steps: int) -> int:
        return max(2, math.ceil(steps / _VALIDATIONS))

    def finish(self, train: Batch, val: Batch) -> None:
        """Train the classifiers afresh, on the features of the frozen encoder."""
        parts = [self.features(x) for x in train.x.split(256)]
        frozen = {name: torch.cat([part.pop(name) for part in parts]) for name in self.probes}
        labels = torch.as_tensor(train.y, device=self.device)
        for name, probe in self.probes.items():
            assert isinstance(probe, _Probe)
            probe.restart(frozen[name][:_SAMPLE_ROWS])

        def loss() -> Tensor:
            rows = torch.randint(len(labels), (_CLASSIFIER_ROWS,), device=self.device)
            losses = self._probe_losses({k: each[rows] for k, each in frozen.items()}, labels[rows])
            return torch.stack(list(losses.values())).sum()

        steps = self.classifier_epochs * max(10, len(train) // _CLASSIFIER_ROWS)
        descend("classifiers", loss, AdamW(self.probes.parameters(), 0.005, 0.5), steps)
        self.recalibrate(val[:_SAMPLE_ROWS].to(self.device))

    def make_metrics(self) -> dict[str, Metric]:
        others = {f"accuracy_{name}": RowMean() for name in self.probes if name != "code"}
        return super().make_metrics() | others

    def evaluate(self, batch: Batch, metrics: dict[str, Metric]) -> None:
        super().evaluate(batch, metrics)
        for name, features in self.features(batch.x).items():
            if name != "code":
                metrics[f"accuracy_{name}"].update(self.probes[name](features).argmax(1) == batch.y)

    def _centred(self, images: Tensor | ArrayLike) -> Tensor:
        return PixelScaling().forward(self.pixels(images))

    def _code(self, images: Tensor | ArrayLike) -> Tensor:
        return self.encoder(self._centred(images))["code"]

    def _probe_losses(self, features: dict[str, Tensor], labels: Any) -> dict[str, Tensor]:
        return {k: cross_entropy(probe(features[k]), labels) for k, probe in self.probes.items()}

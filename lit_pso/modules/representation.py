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
from lit_pso.core.phase import Phase
from lit_pso.core.spec import as_factory
from lit_pso.data import Batch, Schema, Standardiser
from lit_pso.data.scaling import PixelScaling
from lit_pso.metrics import RowMean
from lit_pso.modules.classifier import Classifier
from lit_pso.modules.optimizer import AdamW
from lit_pso.nets import Encoder, RandomFilters, Sketch
from lit_pso.nets.augmenting import augmented
from lit_pso.nets.encoder import as_encoder

_ROUNDS = 5
_SAMPLE_ROWS = 4096
_CLASSIFIER_ROWS = 256  # In a step, on all devices together.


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


class Representation(Classifier):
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
    batch_keys, main_phase = ("image", "label"), "encoder"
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
        self._frozen: dict[str, Tensor] = {}

    @abstractmethod
    def information_loss(self, codes: Tensor, sketches: Tensor) -> Tensor:
        """A loss whose descent raises the information, given the rows of this device."""

    def build(self, schema: Schema) -> None:
        if not schema.image_shape:
            raise UserError("An encoder needs images, from datamodules.Images or a CIFAR.")
        super().build(schema)
        self.encoder = as_encoder(self._make_encoder(schema.image_shape), schema.image_shape)
        self.sketch = self._make_sketch(schema.image_shape)
        widths = self.encoder.widths | {"sketch": self.sketch.size}
        self.probes = nn.ModuleDict({k: _Probe(n, len(self.classes)) for k, n in widths.items()})

    def initialise(self, train: Batch) -> None:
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

    def phases(self) -> list[Phase]:
        rows = len(self.data.split("train"))
        if min(rows // self.trainer.world_size, self.data.batch_size) < 2:
            raise UserError("Information is measured across a batch. Raise --data.batch_size.")
        steps = self.steps_within(self.steps, self.epochs)
        encoder = Phase(
            "encoder",
            steps,
            self._encoder_loss,
            lambda: [AdamW(self.parameters(), self.lr, weight_decay=0.05)],
            round_steps=max(2, math.ceil(steps / _ROUNDS)),
        )
        classifiers = Phase(
            "classifiers",
            self.classifier_epochs * max(10, rows // _CLASSIFIER_ROWS),
            lambda rows, index: self._probe_loss(*rows),
            lambda: [AdamW(self.probes.parameters(), 0.005, weight_decay=0.5)],
            batch_size=1,  # It draws its own rows, from the frozen features.
            prepare=self._frozen_rows,
            start=self._restart_probes,
            settle=lambda: self.recalibrate(self.data.split("val")[:_SAMPLE_ROWS].to(self.device)),
        )
        return [encoder, classifiers] if steps > 0 else [classifiers]

    def make_metrics(self) -> dict[str, Metric]:
        others = {f"accuracy_{name}": RowMean() for name in self.probes if name != "code"}
        return super().make_metrics() | others

    def evaluate(self, batch: Batch, metrics: dict[str, Metric]) -> None:
        super().evaluate(batch, metrics)
        for name, features in self.features(batch.x).items():
            if name != "code":
                metrics[f"accuracy_{name}"].update(self.probes[name](features).argmax(1) == batch.y)

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._frozen = {}

    def _centred(self, images: Tensor | ArrayLike) -> Tensor:
        return PixelScaling().forward(self.pixels(images))

    def _code(self, images: Tensor | ArrayLike) -> Tensor:
        return self.encoder(self._centred(images))["code"]

    def _encoder_loss(self, batch: Batch, index: int) -> Tensor:
        x = self._centred(batch.x)
        features = {**self.encoder(augmented(x, self.mirror)), "sketch": self.sketch(x)}
        codes, sketches = features["code"].to(x), features["sketch"].to(x)
        # Information ignores the code's scale, so errors in its gradient must not move that.
        codes = (codes - codes.mean(0)) / (codes.var(0) + 1e-12).sqrt()
        assert batch.y is not None
        return self.information_loss(codes, sketches) + self._probe_loss(features, batch.y)

    def _frozen_features(self) -> dict[str, Tensor]:
        if not self._frozen:
            with torch.no_grad():
                parts = [self.features(x) for x in self.data.split("train").x.split(256)]
            self._frozen = {name: torch.cat([p.pop(name) for p in parts]) for name in self.probes}
            self._frozen["label"] = torch.as_tensor(self.data.split("train").y, device=self.device)
        return self._frozen

    def _restart_probes(self) -> None:
        for name, probe in self.probes.items():
            assert isinstance(probe, _Probe)
            probe.restart(self._frozen_features()[name][:_SAMPLE_ROWS])

    def _frozen_rows(self, batch: Batch, index: int) -> tuple[dict[str, Tensor], Tensor]:
        parts = self.team.size * self.trainer.accumulate_grad_batches
        frozen, count = self._frozen_features(), math.ceil(_CLASSIFIER_ROWS / parts)
        rows = torch.randint(len(frozen["label"]), (count,), device=self.device)
        return {name: frozen[name][rows] for name in self.probes}, frozen["label"][rows]

    def _probe_loss(self, features: dict[str, Tensor], labels: Tensor) -> Tensor:
        losses = {k: cross_entropy(probe(features[k]), labels) for k, probe in self.probes.items()}
        self.report({f"cross_entropy_{name}": loss.detach() for name, loss in losses.items()})
        return torch.stack(list(losses.values())).sum()

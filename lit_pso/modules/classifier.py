"""What the classifiers share: calibration, metrics and the prediction file's columns."""

from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Categorical
from torchmetrics import Metric

from lit_pso.core.errors import UserError
from lit_pso.data import Batch, Schema
from lit_pso.data.inputs import require_image_shape
from lit_pso.gp import ClassLikelihood
from lit_pso.gp.calibration import temperature
from lit_pso.metrics import CalibrationError, LogLikelihood, RowMean
from lit_pso.modules.base import BaseModule
from lit_pso.modules.judging import judge_classifier
from lit_pso.modules.verdict import Verdict


class Classifier(BaseModule):
    """Class probabilities, with a temperature from validation rows. A subclass gives `log_probs`.

    Attributes:
        classes: The names of the classes, in the order of their probabilities.
        temperature: What the calibration divides the log-probabilities by.
    """

    charts: ClassVar = {
        "Fit": {"log-likelihood": ["val/log_likelihood"], "accuracy": ["val/accuracy"]},
        "Calibration": {"calibration error": ["val/calibration_error"]},
        "Training": {"objective": ["train/(evidence|elbo)"]},
    }
    batch_keys: ClassVar[tuple[str, ...]] = "x", "label"
    temperature: Tensor

    @abstractmethod
    def log_probs(self, x: Tensor | ArrayLike) -> Tensor:
        """The (N, classes) log-probabilities before calibration."""

    def build(self, schema: Schema) -> None:
        if not schema.targets or not schema.targets[0].categories:
            raise UserError(
                "Classification needs labels to predict. Use datamodules.ClassificationTable, "
                "give TensorData an integer y, or load batches of (x, y)."
            )
        self.classes = schema.targets[0].categories
        self.register_buffer("temperature", torch.ones((), dtype=torch.float64))

    def forward(self, x: Tensor | ArrayLike) -> Categorical:
        """The predictive distribution of each row's class index."""
        return Categorical(logits=self.log_probs(x) / self.temperature, validate_args=False)

    def predict(self, x: Tensor) -> dict[str, Tensor | list[str]]:
        probs = self(x).probs
        labels = [self.classes[index] for index in probs.argmax(1).tolist()]
        columns = {f"p_{name}": p for name, p in zip(self.classes, probs.T, strict=True)}
        return {"label": labels, **columns}

    def pixels(self, images: Tensor | ArrayLike) -> Tensor:
        """(N, C, H, W) images, as bytes or as floats in [0, 1], as the latter on the device."""
        images = torch.as_tensor(images, device=self.device)
        require_image_shape(images, self.schema)
        return images.to(self.dtype) / (1 if images.is_floating_point() else 255)

    def class_likelihood(self, make: Callable[[int], ClassLikelihood]) -> ClassLikelihood:
        """The likelihood that an argument makes, once it is known to suit the classes."""
        likelihood, count = make(len(self.classes)), len(self.classes)
        if not isinstance(likelihood, ClassLikelihood) or likelihood.num_classes != count:
            raise UserError(
                f"The likelihood must be a lit_pso.gp.ClassLikelihood of {count} classes."
            )
        return likelihood

    def recalibrate(self, held_out: Batch) -> None:
        """Fit the temperature."""
        assert held_out.y is not None
        log_probs = self.team.map(self.log_probs, held_out.x, chunk=256)
        self.temperature.copy_(temperature(log_probs, held_out.y))

    def judge(self, verdict: Verdict, train: Batch, val: Batch) -> None:
        if train.y is not None and val.y is not None and "log_likelihood" in verdict.metrics:
            judge_classifier(verdict, train.y, val.y, len(self.classes))

    def make_metrics(self) -> dict[str, Metric]:
        return {
            "log_likelihood": LogLikelihood(),
            "accuracy": RowMean(),
            "calibration_error": CalibrationError(),
        }

    def evaluate(self, batch: Batch, metrics: dict[str, Metric]) -> None:
        predicted = self(batch.x)
        metrics["log_likelihood"].update(predicted.log_prob(batch.y))
        metrics["accuracy"].update(predicted.mode == batch.y)
        metrics["calibration_error"].update(predicted.probs, batch.y)

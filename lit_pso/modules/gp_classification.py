"""GP classification."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from gpytorch.kernels import Kernel, RQKernel
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Categorical
from torchmetrics import Metric

from lit_pso import gp
from lit_pso.data import Batch, Schema
from lit_pso.errors import UserError
from lit_pso.gp.blocks import Covariance
from lit_pso.gp.calibration import temperature
from lit_pso.metrics import CalibrationError, LogLikelihood, RowMean
from lit_pso.modules.gp import GPModule


class GPClassification(GPModule):
    """Class probabilities from a SOLVE-GP. The classes share a kernel and its points.

    The closed form regresses on the labels, and gradient steps on the true likelihood follow.

    Args:
        likelihood: Makes the likelihood, given the number of classes. By default Bernoulli for two
            classes, and softmax for more.

    Attributes:
        classes: The names of the classes, in the order of their probabilities.
        temperature: What the calibration divides the log-probabilities by.
    """

    charts: ClassVar = {
        "Fit": {"log-likelihood": ["val/log_likelihood"], "accuracy": ["val/accuracy"]},
        "Calibration": {"calibration error": ["val/calibration_error"]},
        "Training": {"objective": ["train/(evidence|elbo)"]},
    }
    temperature: Tensor

    def __init__(
        self,
        inducing: Sequence[int] = (256, 256),
        kernel: Callable[[], Kernel] = RQKernel,
        covariance: Covariance | list[Covariance] = "shared",
        float64: bool = True,
        likelihood: Callable[[int], gp.ClassLikelihood] | None = None,
        hyper_rows: int = 512,
        steps: int = 400,
        **kwargs: Any,
    ) -> None:
        kwargs |= {"hyper_rows": hyper_rows, "steps": steps}
        super().__init__(inducing, kernel, covariance, float64, **kwargs)
        self._make_likelihood = likelihood

    def build(self, schema: Schema) -> None:
        if not schema.targets or not schema.targets[0].categories:
            raise UserError(
                "Classification needs labels to predict. Use datamodules.ClassificationTable, or "
                "give TensorData an integer y."
            )
        self.classes = schema.targets[0].categories
        usual = gp.BernoulliLikelihood if len(self.classes) == 2 else gp.SoftmaxLikelihood
        self.likelihood = (self._make_likelihood or usual)(len(self.classes))
        self.build_gp(schema, self.likelihood.outputs, noises=1)
        self.register_buffer("temperature", torch.ones((), dtype=torch.float64))

    def forward(self, x: Tensor | ArrayLike) -> Categorical:
        """The predictive distribution of each row's class index."""
        return Categorical(logits=self._log_probs(x) / self.temperature, validate_args=False)

    def predict(self, x: Tensor) -> dict[str, Tensor | list[str]]:
        probs = self(x).probs
        labels = [self.classes[index] for index in probs.argmax(1).tolist()]
        return {
            "label": labels,
            **{f"p_{c}": p for c, p in zip(self.classes, probs.T, strict=True)},
        }

    def regression_targets(self, y: Tensor) -> Tensor:
        return self.likelihood.regression_targets(y)

    def elbo(self, x: Tensor, y: Tensor, rows: int) -> Tensor:
        expected = self.likelihood.expected(y, *self.marginals(x)).mean()
        return expected - self.gp.variational_strategy.kl_divergence() / rows

    def recalibrate(self, held_out: Batch) -> None:
        assert held_out.y is not None
        log_probs = torch.cat([self._log_probs(x) for x in held_out.x.split(1024)])
        self.temperature.copy_(temperature(log_probs, held_out.y))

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

    def _log_probs(self, x: Tensor | ArrayLike) -> Tensor:
        return self.likelihood.log_probs(*self.marginals(self.scaled(x)))

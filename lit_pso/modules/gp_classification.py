"""GP classification."""

from collections.abc import Callable, Sequence
from typing import Any

from gpytorch.kernels import Kernel, RQKernel
from numpy.typing import ArrayLike
from torch import Tensor

from lit_pso import gp
from lit_pso.core.spec import as_factory
from lit_pso.data import Schema
from lit_pso.gp.blocks import Covariance
from lit_pso.modules.classifier import Classifier
from lit_pso.modules.gp import GPModule


class GPClassification(Classifier, GPModule):
    """Class probabilities from a SOLVE-GP. The classes share a kernel and its points.

    The closed form regresses on the labels, and gradient steps on the true likelihood follow.

    Args:
        likelihood: One, or what makes one given the number of classes. By default Bernoulli for
            two classes, and softmax for more.
    """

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
        self._make_likelihood = as_factory(likelihood)

    def build(self, schema: Schema) -> None:
        super().build(schema)
        usual = gp.BernoulliLikelihood if len(self.classes) == 2 else gp.SoftmaxLikelihood
        self.likelihood = self.class_likelihood(self._make_likelihood or usual)
        self.build_gp(schema, self.likelihood.outputs, noises=1)

    def regression_targets(self, y: Tensor) -> Tensor:
        return self.likelihood.regression_targets(y)

    def elbo(self, x: Tensor, y: Tensor, rows: int) -> Tensor:
        expected = self.likelihood.expected(y, *self.marginals(x)).mean()
        return expected - self.gp.variational_strategy.kl_divergence() / rows

    def log_probs(self, x: Tensor | ArrayLike) -> Tensor:
        return self.likelihood.log_probs(*self.marginals(self.scaled(x)))

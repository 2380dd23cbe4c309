"""GP classification."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from gpytorch.kernels import Kernel, RQKernel
from numpy.typing import ArrayLike
from torch import Tensor

from lit_pso import gp
from lit_pso.core.phase import Phase
from lit_pso.core.spec import as_factory
from lit_pso.core.tensors import register_optional
from lit_pso.data import Batch, Schema
from lit_pso.gp.blocks import Covariance
from lit_pso.gp.calibration import temperature
from lit_pso.gp.exact import Rows
from lit_pso.gp.logistic import fit_logistic, linear_logits
from lit_pso.gp.search import WIDE
from lit_pso.modules.classifier import Classifying
from lit_pso.modules.gp import GPModule
from lit_pso.modules.gp_search import POOL_ROWS, described
from lit_pso.modules.verdict import Verdict


class GPClassification(Classifying, GPModule):
    """Class probabilities from a SOLVE-GP. The classes share a kernel and its points.

    The closed form regresses on the labels, and gradient steps on the true likelihood follow. With
    many inputs, as embeddings have, the logits are averaged with a logistic regression's.

    Args:
        likelihood: One, or what makes one given the number of classes. By default Bernoulli for
            two classes, and softmax for more.

    Attributes:
        linear: The logistic regression's weights, if there is one.
        linear_share: Its share of the logits, which validation rows choose.
    """

    linear: Tensor
    linear_share: Tensor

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
        self.build_classes()
        usual = gp.BernoulliLikelihood if len(self.classes) == 2 else gp.SoftmaxLikelihood
        self.likelihood = self.class_likelihood(self._make_likelihood or usual)
        self.build_gp(schema, self.likelihood.outputs, noises=1)
        register_optional(self, "linear")
        register_optional(self, "linear_share")

    def regressed(self, rows: Rows) -> Rows:
        return rows._replace(y=self.regression_targets(rows.y).reshape(len(rows.y), -1).to(rows.x))

    def regression_targets(self, y: Tensor) -> Tensor:
        """The values of f that labels stand for."""
        return self.likelihood.regression_targets(y)

    def elbo(self, x: Tensor, y: Tensor, rows: int) -> Tensor:
        expected = self.likelihood.expected(y, *self.marginals(x)).mean()
        return expected - self.gp.variational_strategy.kl_divergence() / rows

    def log_probs(self, x: Tensor | ArrayLike) -> Tensor:
        return self._mixed(self.scaled(x), self.linear_share)[0]

    def refinements(self) -> list[Phase]:
        def fit(batch: object, index: int) -> None:
            splits = self.data.split("train"), self.data.split("val")
            train, val = (self.scaled_rows(rows[:POOL_ROWS])[:2] for rows in splits)
            self.linear = fit_logistic(train, val, len(self.classes)).to(self.linear)
            self.linear_share = self.linear_share.new_tensor([0.5])

        wide = self.search and self.inputs.features > WIDE
        return [Phase("linear part", 1, fit, settle=self._calibrate)] if wide else []

    def recalibrate(self, held_out: Batch) -> None:
        x, labels, *_ = self.scaled_rows(held_out)
        shares = torch.linspace(0, 1, 11 if len(self.linear) else 1, device=x.device).to(x)
        each = self.team.map(
            lambda rows: self._mixed(rows, shares).movedim(0, 1), x, chunk=256
        ).movedim(1, 0)
        heats = torch.stack([temperature(log_probs, labels) for log_probs in each])
        fits = (
            (each / heats[:, None, None])
            .log_softmax(2)[:, torch.arange(len(x), device=x.device), labels]
            .sum(1)
        )
        best = (fits - (2 * shares - 1).square()).argmax()  # A few rows leave it near a half.
        self.temperature.copy_(heats[best])
        self.linear_share[:] = shares[best]

    def judge(self, verdict: Verdict, train: Batch, val: Batch) -> None:
        linear = "".join(f"; {s:.0%} of the logits are a linear model's" for s in self.linear_share)
        verdict.notes.append(f"Model: {described(self.exact, self.inputs, self.scaling)}{linear}.")
        self.note_rows(verdict, train)
        super().judge(verdict, train, val)

    def _mixed(self, x: Tensor, shares: Tensor) -> Tensor:
        """The (shares, N, classes) log-probabilities at scaled inputs."""
        own = self.likelihood.log_probs(*self.marginals(x))[None]
        if not len(self.linear):
            return own
        return own.lerp(linear_logits(self.linear, x), shares.to(x)[:, None, None]).log_softmax(2)

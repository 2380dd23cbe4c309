"""Likelihoods for class labels, with deterministic predictions."""

import math
from abc import abstractmethod
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import Likelihood
from numpy.polynomial.hermite_e import hermegauss
from torch import Tensor
from torch.distributions import Categorical
from torch.nn.functional import one_hot
from torch.special import log_ndtr

from lit_pso.core.errors import UserError

__all__ = ["BernoulliLikelihood", "ClassLikelihood", "RobustMaxLikelihood", "SoftmaxLikelihood"]


class ClassLikelihood(Likelihood):
    """p(y | f) for labels 0, ..., C - 1, to use with GPyTorch's `VariationalELBO`.

    Expectations over f use fixed nodes, so a row's result depends on no random state and on no
    other row. A subclass gives `forward`, `expected` and `log_probs`.

    Args:
        num_classes: The number of classes C.

    Attributes:
        outputs: How many latent functions the GP must have. None means one, without an axis.
    """

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        if num_classes < 2:
            raise UserError(f"Classification needs at least two classes, but has {num_classes}.")
        self.num_classes = num_classes
        self.outputs: int | None = num_classes

    @abstractmethod
    def expected(self, labels: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """Return E log p(y | f) for each row, given the marginals of f."""

    @abstractmethod
    def log_probs(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Return log E p(y | f) for each row and class, given the marginals of f."""

    def regression_targets(self, labels: Tensor) -> Tensor:
        """Return values of f that stand for the labels. Regressing on them is a good start."""
        own = labels[..., None] == torch.arange(self.num_classes, device=labels.device)
        return 4.0 * (own.long() - 1 / self.num_classes)

    def expected_log_prob(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: Any, **kwargs: Any
    ) -> Tensor:
        return self.expected(observations.long(), function_dist.mean, function_dist.variance)

    def marginal(self, function_dist: MultivariateNormal, *args: Any, **kwargs: Any) -> Categorical:
        return Categorical(logits=self.log_probs(function_dist.mean, function_dist.variance))

    def log_marginal(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: Any, **kwargs: Any
    ) -> Tensor:
        return self.marginal(function_dist).log_prob(observations)

    def _register_quadrature(self, count: int) -> None:
        """Keep Gauss-Hermite nodes and weights for an expectation under N(0, 1)."""
        nodes, weights = map(torch.from_numpy, hermegauss(count))
        self.register_buffer("nodes", nodes, persistent=False)
        self.register_buffer("weights", weights / weights.sum(), persistent=False)


class BernoulliLikelihood(ClassLikelihood):
    """Two classes and one latent function: p(y = 1 | f) = Phi(f).

    It agrees with GPyTorch's, and keeps its precision where a probability is close to 0 or 1.

    Args:
        num_classes: Must be 2.

    Example:
        >>> BernoulliLikelihood().log_probs(torch.tensor([2.0]), torch.tensor([3.0])).exp()
        tensor([[0.1587, 0.8413]])
    """

    def __init__(self, num_classes: int = 2) -> None:
        super().__init__(num_classes)
        if num_classes != 2:
            raise UserError(
                f"The Bernoulli likelihood takes two classes, but there are {num_classes}. Use "
                "SoftmaxLikelihood or RobustMaxLikelihood."
            )
        self.outputs = None
        self._register_quadrature(20)

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Categorical:
        exact = torch.zeros_like(function_samples)
        return Categorical(logits=self.log_probs(function_samples, exact))

    def expected(self, labels: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        margin = (2 * labels - 1) * mean
        values = margin[..., None] + variance.sqrt()[..., None] * self.nodes.to(mean)
        return (log_ndtr(values) * self.weights.to(mean)).sum(-1)

    def log_probs(self, mean: Tensor, variance: Tensor) -> Tensor:
        margin = mean / (1 + variance).sqrt()
        return log_ndtr(torch.stack([-margin, margin], dim=-1))

    def regression_targets(self, labels: Tensor) -> Tensor:
        return 4.0 * labels - 2.0


class SoftmaxLikelihood(ClassLikelihood):
    """p(y | f) = softmax(f)_y, with one latent function for each class.

    Unlike GPyTorch's it learns no mixing weights, and never transposes a batch of C rows.

    Args:
        num_classes: The number of classes C.
        num_nodes: How many quasi-random nodes estimate an expectation. They come in pairs +-z.

    Example:
        >>> SoftmaxLikelihood(2).log_probs(torch.tensor([[0.0, 1.0]]), torch.zeros(1, 2)).exp()
        tensor([[0.2689, 0.7311]])
    """

    def __init__(self, num_classes: int, num_nodes: int = 128) -> None:
        super().__init__(num_classes)
        engine = torch.quasirandom.SobolEngine(num_classes, scramble=True, seed=0)
        nodes = torch.special.ndtri(engine.draw(math.ceil(num_nodes / 2), dtype=torch.float64))
        nodes = nodes / nodes.square().mean(0).sqrt()
        self.register_buffer("nodes", torch.cat([nodes, -nodes]))

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Categorical:
        return Categorical(logits=function_samples)

    def expected(self, labels: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return _pick(mean, labels) - self._values(mean, variance).logsumexp(-1).mean(-1)

    def log_probs(self, mean: Tensor, variance: Tensor) -> Tensor:
        return self._values(mean, variance).log_softmax(-1).logsumexp(-2).log_softmax(-1)

    def _values(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Return f at the nodes, with shape (..., N, nodes, C)."""
        return mean.unsqueeze(-2) + variance.sqrt().unsqueeze(-2) * self.nodes.to(mean)


class RobustMaxLikelihood(ClassLikelihood):
    """The largest function names the class, but for a slip (Hernandez-Lobato et al., 2011).

    With p the probability that the true class's function is the largest,

        E log p(y | f) = p log(1 - eps) + (1 - p) log(eps / (C - 1))

    Args:
        num_classes: The number of classes C.
        epsilon: The probability eps of a slip.
        num_nodes: How many Gauss-Hermite nodes compute p.

    Example:
        >>> mean, variance = torch.tensor([[9.0, 0.0, 0.0]]), torch.ones(1, 3)
        >>> RobustMaxLikelihood(3, epsilon=0.1).log_probs(mean, variance).exp()
        tensor([[0.9000, 0.0500, 0.0500]])
    """

    def __init__(self, num_classes: int, epsilon: float = 1e-3, num_nodes: int = 20) -> None:
        super().__init__(num_classes)
        if not 0 < epsilon < 1 - 1 / num_classes:
            raise UserError(f"epsilon is {epsilon}. Give a small probability, such as 0.001.")
        self.hit, self.miss = 1 - epsilon, epsilon / (num_classes - 1)
        self._register_quadrature(num_nodes)

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Categorical:
        largest = one_hot(function_samples.argmax(-1), self.num_classes).to(function_samples)
        return Categorical(probs=self.miss + (self.hit - self.miss) * largest)

    def expected(self, labels: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        p = self._largest(labels, mean, variance)
        return p * math.log(self.hit) + (1 - p) * math.log(self.miss)

    def log_probs(self, mean: Tensor, variance: Tensor) -> Tensor:
        classes = torch.arange(self.num_classes, device=mean.device)
        p = torch.stack([self._largest(label, mean, variance) for label in classes], dim=-1)
        return (self.miss + (self.hit - self.miss) * p / p.sum(-1, keepdim=True)).log()

    def _largest(self, labels: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """Return the probability that each label's function exceeds all the others."""
        std = variance.sqrt()
        own = _pick(mean, labels)[..., None] + _pick(std, labels)[..., None] * self.nodes.to(mean)
        below = log_ndtr((own[..., None] - mean.unsqueeze(-2)) / std.unsqueeze(-2))
        rivals = torch.arange(self.num_classes, device=mean.device) != labels[..., None, None]
        return ((below * rivals).sum(-1).exp() * self.weights.to(mean)).sum(-1)


def _pick(values: Tensor, labels: Tensor) -> Tensor:
    """Return each row's entry for its label."""
    return values.gather(-1, labels.expand(values.shape[:-1])[..., None]).squeeze(-1)

"""An exact GP on a few hundred rows, on which hyperparameters are learnt and models compared."""

import math
from typing import NamedTuple, Self

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor, nn

from lit_pso.core.solvers import solve_factored
from lit_pso.gp.kernels import initialize_kernel, keep_within_priors, log_prior
from lit_pso.gp.linalg import add_diagonal, cholesky, solve_lower
from lit_pso.gp.noise import Noise
from lit_pso.gp.objectives import gaussian_log_density
from lit_pso.gp.replicates import first_copies, has_replicates
from lit_pso.gp.structure import StructuredKernel

LEAST_NOISE = 1e-6
_CLUSTERS = 12
_LARGEST_ALPHA = 300  # Beyond it, a rational quadratic kernel is an RBF that only loses digits.
_MOST_SHARED = 0.99  # The largest correlation of the noise within a subject.


class Rows(NamedTuple):
    """Some rows of a table.

    Attributes:
        x: The scaled (N, D) inputs.
        y: The (N, C) targets, in the data's units.
        weight: Their (N,) relative precisions, if those differ.
        group: Equal for the rows of one subject, if there are subjects.
    """

    x: Tensor
    y: Tensor
    weight: Tensor | None = None
    group: Tensor | None = None

    def take(self, rows: Tensor | slice) -> "Rows":
        """Some of the rows."""
        return Rows(self.x[rows], self.y[rows], *(p if p is None else p[rows] for p in self[2:]))

    def noise(self, usual: Tensor) -> Tensor:
        """Each row's noise variance, given that of a row whose weight is 1."""
        return usual if self.weight is None else usual / self.weight[:, None]

    def once(self) -> "Rows":
        """The rows with each copy once, since a second one would seem to rule out noise."""
        return self if has_replicates(self.x, self.y) else self.take(first_copies(self.x, self.y))


def with_neighbours(x: Tensor, count: int) -> Tensor:
    """The indices of so many rows: half of them at random, and half in a few tight clusters.

    Random rows of a large table are far apart, and so hide whatever happens at short range.
    """
    order = torch.randperm(len(x), device=x.device)
    distance = torch.cdist(x, x[order[:_CLUSTERS]]).amin(1).index_fill(0, order[: count // 2], -1)
    return distance.topk(min(count, len(x)), largest=False).indices


class Exact(nn.Module):
    """A prior and a noise model, with exact inference on the latter's sites.

    The noise of one subject's rows is correlated, by a share that is learnt too. Otherwise the
    kernel would learn to recognise subjects, which tells it nothing about a new one.

    Args:
        kernel: The prior's.
        mean: The prior's.
        log_noise: The logarithm of one noise variance, or of one for each output.
        noise_model: How the targets scatter.
    """

    def __init__(
        self, kernel: Kernel, mean: Mean, log_noise: nn.Parameter, noise_model: Noise
    ) -> None:
        super().__init__()
        self.kernel, self.mean, self.log_noise = kernel, mean, log_noise
        self.noise_model, self.raw_correlation = noise_model, nn.Parameter(log_noise.new_zeros(()))

    @torch.no_grad()
    def reset(self, rows: Rows) -> Self:
        """Give the hyperparameters their starting values for these rows."""
        initialize_kernel(self.kernel, rows.x, self.noise_model.bulk_targets(rows.y).to(rows.x))
        self.log_noise.fill_((0.1 * self.kernel.outputscale).log())
        self.mean.raw_constant.zero_()
        if isinstance(self.kernel, StructuredKernel):
            self.kernel.base_kernel.raw_alpha.zero_()
        return self

    @property
    def noise(self) -> Tensor:
        """The noise variances."""
        return self.log_noise.exp() + LEAST_NOISE

    def evidence(self, rows: Rows, start: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """The log-evidence of the sites for each row, and the estimate of f that they came from."""
        covariance, errors, variance, f = self._sites(rows, start)
        noisy = self._noisy(covariance.expand(len(variance), -1, -1), variance, rows)
        return gaussian_log_density(noisy, errors, None), f

    @torch.enable_grad()
    def fit(self, rows: Rows, steps: int, pull: float = 0.0) -> float:
        """Raise the evidence by Rprop until it stalls, and give it in nats, with the prior's.

        `pull` is the precision of a Gaussian prior on the logarithms of the lengthscales. It keeps
        a few rows from switching inputs off, or from explaining themselves by one.
        """
        moved = [parameter for parameter in self.parameters() if parameter.requires_grad]
        scales = [p for name, p in self.named_parameters() if name.endswith("raw_lengthscale")]
        usual, count = math.log(rows.x.shape[1]) / 2 + 0.5, len(rows.x)
        optimizer = torch.optim.Rprop(
            moved, 0.2, etas=(0.5, 1.3), step_sizes=(1e-3, 0.8), foreach=True
        )
        history, best, f = [-math.inf], [p.detach().clone() for p in moved], None
        for _ in range(steps):
            evidence, f = self.evidence(rows, f)
            total = (
                count * evidence
                + log_prior(self.kernel)
                - pull * sum((p - usual).square().sum() for p in scales) / 2
            )
            if (value := float(total.detach())) > history[-1] or self.noise_model.iterations > 1:
                best = [p.detach().clone() for p in moved]
            history.append(value if self.noise_model.iterations > 1 else max(history[-1], value))
            if len(history) > 8 and abs(history[-1] - history[-5]) < 0.3:
                break
            gradients = torch.autograd.grad(-total, moved, materialize_grads=True)
            for parameter, gradient in zip(moved, gradients, strict=True):
                parameter.grad = gradient
            with torch.device("cpu"):  # Where it keeps its count of the steps.
                optimizer.step()
            keep_within_priors(self.kernel)
            for name, parameter in self.kernel.named_parameters():
                if name.endswith("raw_alpha") and parameter.requires_grad:
                    parameter.data.clamp_(max=math.log(_LARGEST_ALPHA))
        for parameter, kept in zip(moved, best, strict=True):
            parameter.data, parameter.grad = kept, None
        return history[-1]

    @torch.no_grad()
    def left_out(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The (N, 1) mean and variance of f at each row, given other subjects. For one output."""
        covariance, errors, variance, _ = self._sites(rows)
        inverse = torch.cholesky_inverse(self._factor(covariance, variance[0], rows))
        alone = torch.arange(len(rows.x), device=rows.x.device)
        group = alone if rows.group is None else rows.group
        unseen = torch.cholesky_inverse(cholesky(inverse * (group[:, None] == group)))
        mean = self._prior_mean(rows.x) + errors[0] - unseen @ (inverse @ errors[0])
        return mean, (unseen.diagonal() - variance[0]).clamp(min=0)[:, None]

    @torch.no_grad()
    def weights(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """For the first output: the (N, 1) weights a in f = mean + K a, and the sites' factor."""
        covariance, errors, variance, _ = self._sites(rows)
        factor = self._factor(covariance, variance[0], rows)
        return solve_factored(factor, errors[0, :, :1]), factor

    @torch.no_grad()
    def marginals(self, rows: Rows, x: Tensor) -> tuple[Tensor, Tensor]:
        """The (Q, 1) mean and variance of the first output of f at other inputs."""
        (weights, factor), cross = self.weights(rows), self.kernel(rows.x, x).to_dense().double()
        variance = self.kernel(x, diag=True) - solve_lower(factor, cross).square().sum(0)
        return self._prior_mean(x)[:, :1] + cross.T @ weights, variance.clamp(min=0)[:, None]

    def _prior_mean(self, x: Tensor) -> Tensor:
        return torch.atleast_2d(self.mean(x)).T

    def _sites(
        self, rows: Rows, f: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """K; the sites' (B, N, C / B) errors and (B, N) variances, for B noises; and f."""
        covariance, prior = self.kernel(rows.x).to_dense().double(), self._prior_mean(rows.x)
        refits = self.noise_model.iterations - 1
        for left in range(refits if f is None else min(refits, 1), -1, -1):
            targets, variance = self.noise_model.sites(rows.x, rows.y, f, self.noise)
            variance = rows.noise(variance)
            errors, variance = (targets - prior).double(), variance.T[: len(self.noise)].double()
            if left:
                factor = self._factor(covariance, variance[0], rows).detach()
                f = (prior + covariance @ solve_factored(factor, errors)).detach().to(rows.x)
        return covariance, errors.T.reshape(len(variance), -1, len(errors)).mT, variance, f

    def _noisy(self, covariance: Tensor, variance: Tensor, rows: Rows) -> Tensor:
        if rows.group is None:
            return add_diagonal(covariance, variance)
        share = _MOST_SHARED * self.raw_correlation.sigmoid()
        shared = (share * variance).sqrt()[..., None]
        same = rows.group[:, None] == rows.group
        return add_diagonal(covariance + same * shared * shared.mT, (1 - share) * variance)

    def _factor(self, covariance: Tensor, variance: Tensor, rows: Rows) -> Tensor:
        return cholesky(self._noisy(covariance, variance, rows))

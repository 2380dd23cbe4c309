"""Priors over functions, for a functional BNN. They see standardised inputs and targets."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from gpytorch.kernels import Kernel, PeriodicKernel, RQKernel
from linear_operator import to_dense
from torch import Tensor, nn
from torch.distributions import MultivariateNormal

from lit_pso.core.errors import require_positive
from lit_pso.gp import initialize_kernel, scaled_kernel
from lit_pso.gp.linalg import add_diagonal, cholesky

__all__ = ["FunctionPrior", "GPPrior", "ImplicitPrior", "PiecewisePrior"]

_PERIODS = 150


class FunctionPrior(nn.Module, ABC):
    """A distribution over functions. Its constructor takes the number of inputs first."""

    @abstractmethod
    def marginal(self, x: Tensor, jitter: float) -> Tensor | Callable[[Tensor], Tensor]:
        """The values at (N, d) points plus noise of sd `jitter`: their log-density, or samples."""


class GPPrior(FunctionPrior):
    """A Gaussian process of mean zero, in float64. A fit sets its kernel by the evidence.

    Args:
        in_features: The number of inputs.
        kernel: Makes the kernel, which gets a scale and a lengthscale for each input.

    Example:
        >>> GPPrior(2).distribution(torch.randn(5, 2), 0.01).sample((3,)).shape
        torch.Size([3, 5])
    """

    def __init__(self, in_features: int, kernel: Callable[[], Kernel] = RQKernel) -> None:
        super().__init__()
        self.kernel = scaled_kernel(in_features, kernel).double()

    def covariance(self, x: Tensor, noise: Tensor | float) -> Tensor:
        """That of the values at (N, d) points, plus noise of the given variance."""
        return add_diagonal(to_dense(self.kernel(x.double())), noise)

    def distribution(self, x: Tensor, noise: Tensor | float) -> MultivariateNormal:
        """The values at (N, d) points, plus noise of the given variance."""
        root = cholesky(self.covariance(x, noise))
        return MultivariateNormal(root.new_zeros(len(x)), scale_tril=root, validate_args=False)

    def marginal(self, x: Tensor, jitter: float) -> Callable[[Tensor], Tensor]:
        with torch.no_grad():
            return self.distribution(x, jitter**2).log_prob

    @torch.no_grad()
    def start(self, x: Tensor, y: Tensor, noise: Tensor | float) -> None:
        """Set the kernel's scales from (N, d) inputs and (N,) targets, and scan for its periods.

        The evidence has a narrow peak at each period that fits, which gradient steps rarely find.
        """
        initialize_kernel(self.kernel, x, y)
        for part in self.kernel.modules():
            if not isinstance(part, PeriodicKernel):
                continue
            part.lengthscale = torch.full_like(part.lengthscale, 2.0)  # It is not in x's units.
            periods, evidence = 1 / torch.linspace(0.25, 8, _PERIODS, device=x.device), []
            for period in periods:
                part.period_length = period
                evidence.append(self.distribution(x, noise).log_prob(y))
            part.period_length = periods[torch.stack(evidence).argmax()]


class ImplicitPrior(FunctionPrior):
    """A prior that can only be sampled. A subclass gives `sample`.

    Args:
        draws: The functions from which each step estimates the prior's score.
    """

    def __init__(self, draws: int = 256) -> None:
        super().__init__()
        require_positive(draws=draws)
        self.draws = draws

    @abstractmethod
    def sample(self, x: Tensor, count: int) -> Tensor:
        """The (count, N) values of random functions at (N, d) points."""

    def marginal(self, x: Tensor, jitter: float) -> Tensor:
        values = self.sample(x, self.draws)
        return values + jitter * torch.randn_like(values)


class PiecewisePrior(ImplicitPrior):
    """Functions that are constant, or linear, between random knots along a random direction.

    Knots are uniform within `reach` of the origin, and the heights there are standard normal.

    Args:
        in_features: The number of inputs.
        knots: The knots of each function.
        linear: Join the heights by lines, not by steps.
        reach: In standard deviations of the inputs.
        draws: As in `ImplicitPrior`.

    Example:
        >>> len(PiecewisePrior(1, knots=2).sample(torch.linspace(-3, 3, 999)[:, None], 1).unique())
        3
    """

    def __init__(
        self,
        in_features: int,
        knots: int = 4,
        linear: bool = False,
        reach: float = 2.5,
        draws: int = 256,
    ) -> None:
        super().__init__(draws)
        require_positive(knots=knots, reach=reach)
        self.knots, self.linear, self.reach = knots, linear, reach

    def sample(self, x: Tensor, count: int) -> Tensor:
        along = nn.functional.normalize(x.new_empty(count, x.shape[1]).normal_()) @ x.T
        knots = x.new_empty(count, self.knots).uniform_(-self.reach, self.reach).sort().values
        heights = x.new_empty(count, self.knots + 1).normal_()
        piece = torch.searchsorted(knots, along)
        if not self.linear:
            return heights.gather(1, piece)
        before, after = (piece - 1).clamp(min=0), piece.clamp(max=self.knots - 1)
        start, end = knots.gather(1, before), knots.gather(1, after)
        done = (along - start) / (end - start).where(end > start, math.inf)
        return heights.gather(1, before).lerp(heights.gather(1, after), done)

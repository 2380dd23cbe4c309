"""Kernels made from a class and the number of inputs, and starting values for any kernel."""

import math
from collections.abc import Callable
from typing import Any

import torch
from gpytorch import kernels
from gpytorch.constraints import GreaterThan, Interval, Positive
from gpytorch.kernels import ConstantKernel, Kernel, RQKernel, ScaleKernel
from linear_operator import to_dense
from torch import Tensor, nn
from torch.distributions import Uniform

from lit_pso.core.errors import UserError
from lit_pso.gp.distance import with_smooth_distances

__all__ = ["ProductKernel", "SumKernel", "initialize_kernel", "scaled_kernel"]

_SMALLEST = 1e-6  # The floor under every positive hyperparameter.
# Their parts see their own inputs. Another kernel may hand its parts anything.
_PLAIN_WRAPPERS = ScaleKernel, kernels.AdditiveKernel, kernels.ProductKernel, nn.ModuleList


def scaled_kernel(features: int, base: Callable[..., Kernel] = RQKernel) -> ScaleKernel:
    """Return a kernel with a learnt scale and one lengthscale for each input.

    Positive hyperparameters are learnt as logarithms, so a step multiplies them, whatever their
    size. The default is rational quadratic:

        k(x, x') = s (1 + |(x - x') / l|^2 / (2 alpha))^-alpha

    It mixes RBF kernels of many widths, and learns how many: a large alpha suits a smooth target
    about as well as an RBF kernel does, and a small one suits a rough target as a Matern does.

    Args:
        features: The number of inputs.
        base: A kernel's class, or a partial of it. With `ard_num_dims=1` its inputs share one
            lengthscale. A kernel itself keeps the lengthscales that it has.

    Example:
        >>> scaled_kernel(3).base_kernel.lengthscale.shape
        torch.Size([1, 3])
    """
    kernel = ScaleKernel(_for_inputs(base, features))
    _require_width(kernel.base_kernel, features)
    for part in kernel.modules():
        for name, raw in part.named_parameters(recurse=False):
            constraint: Any = getattr(part, f"{name}_constraint", None)
            if type(constraint) is Positive:
                logarithmic = GreaterThan(_SMALLEST, torch.exp, torch.log)
                raw.data = logarithmic.inverse_transform(constraint.transform(raw.data))
                part.register_constraint(name, logarithmic)
    return with_smooth_distances(kernel)


def _for_inputs(base: Callable[..., Kernel], features: int) -> Kernel:
    """Make a kernel with a lengthscale for each input that it uses, or with one for all."""
    if isinstance(base, Kernel):
        return base
    kind, given = getattr(base, "func", base), dict(getattr(base, "keywords", {}))
    used = given.get("active_dims") or range(features)
    if max(used) >= features:
        raise UserError(
            f"A kernel's active_dims are {list(used)}, but the inputs go from 0 to {features - 1}."
        )
    if given.pop("ard_num_dims", None) != 1 and kind is not ConstantKernel:
        given["ard_num_dims"] = len(used)
    return kind(**given)


def _require_width(part: nn.Module, features: int) -> None:
    """Refuse a kernel, or a part of one, with lengthscales for another number of inputs."""
    if (chosen := getattr(part, "active_dims", None)) is not None:
        features = len(chosen)
    if getattr(part, "has_lengthscale", False) and part.ard_num_dims not in (None, 1, features):
        raise UserError(f"The kernel does not take {features} inputs, but {part.ard_num_dims}.")
    for inner in part.children() if type(part) in _PLAIN_WRAPPERS else ():
        _require_width(inner, features)


class _Combination(Kernel):
    def __init__(self, parts: list[Kernel]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def _values(self, x1: Tensor, x2: Tensor, **params: Any) -> list[Tensor]:
        return [to_dense(part(x1, x2, **params)) for part in self.parts]


class SumKernel(_Combination):
    """A sum of kernels, each with its own scale. Unlike GPyTorch's, YAML can describe it.

    Args:
        parts: The kernels' classes, or partials of them.
        ard_num_dims: The number of inputs. `scaled_kernel` fills it in.

    Example:
        >>> from gpytorch.kernels import LinearKernel, RBFKernel
        >>> SumKernel([RBFKernel, LinearKernel], ard_num_dims=2)(torch.randn(5, 2)).shape
        torch.Size([5, 5])
    """

    def __init__(self, parts: list[Callable[[], Kernel]], ard_num_dims: int | None = None) -> None:
        super().__init__([ScaleKernel(_for_inputs(part, ard_num_dims or 1)) for part in parts])

    def forward(self, x1: Tensor, x2: Tensor, **params: Any) -> Tensor:
        first, *rest = self._values(x1, x2, **params)
        return sum(rest, first)


class ProductKernel(_Combination):
    """A product of kernels. Unlike GPyTorch's, YAML can describe it.

    Args:
        parts: The kernels' classes, or partials of them.
        ard_num_dims: The number of inputs. `scaled_kernel` fills it in.
    """

    def __init__(self, parts: list[Callable[[], Kernel]], ard_num_dims: int | None = None) -> None:
        super().__init__([_for_inputs(part, ard_num_dims or 1) for part in parts])

    def forward(self, x1: Tensor, x2: Tensor, **params: Any) -> Tensor:
        first, *rest = self._values(x1, x2, **params)
        return math.prod(rest, start=first)


@torch.no_grad()
def initialize_kernel(kernel: Kernel, x: Tensor, y: Tensor) -> None:
    """Set a kernel's lengthscales from the inputs' spread and its scale from the targets'.

    Two typical rows end up two lengthscales apart, so they are neither alike nor unrelated. The
    kernel's constraints, and the bounds of its priors, come first.

    Args:
        kernel: Any GPyTorch kernel. Only those lengthscales of its parts that are not frozen
            change, and its own `outputscale` if it has one.
        x: Inputs, with shape (N, D).
        y: Targets, with shape (N,) or (N, C).

    Example:
        >>> kernel = scaled_kernel(2)
        >>> x = torch.tensor([[-1.0, -10.0], [1.0, 10.0]])
        >>> initialize_kernel(kernel, x, y=torch.tensor([3.0, 7.0]))
        >>> kernel.base_kernel.lengthscale.detach().round(), kernel.outputscale.detach().round()
        (tensor([[ 1., 10.]]), tensor(4.))
    """
    if isinstance(kernel, ScaleKernel):
        kernel.outputscale = _unit_if_constant(y.var(0, correction=0).mean())
    spread = _unit_if_constant(x.std(0, correction=0))
    for part in kernel.modules():
        if isinstance(part, Kernel) and part.has_lengthscale and part.raw_lengthscale.requires_grad:
            own = spread if part.active_dims is None else spread[part.active_dims]
            if part.lengthscale.shape[-1] == len(own):
                start = own * math.sqrt(len(own) / 2)
            else:
                start = (own.square().sum() / 2).sqrt()
            part.lengthscale = _inside(start, part.raw_lengthscale_constraint)
    keep_within_priors(kernel)


def log_prior(kernel: Kernel) -> Tensor | float:
    """The log-density of the priors on a kernel's hyperparameters."""
    return sum(
        prior.log_prob(value(part)).sum() for _, part, prior, value, _ in kernel.named_priors()
    )


@torch.no_grad()
def keep_within_priors(kernel: Kernel) -> None:
    """Move any hyperparameter that has left its prior's support back to the edge."""
    for _, part, prior, value, set_value in kernel.named_priors():
        if set_value and isinstance(prior, Uniform):
            margin = 1e-4 * (prior.high - prior.low)
            low, high = (b.to(value(part)) for b in (prior.low + margin, prior.high - margin))
            set_value(part, value(part).clamp(low, high))


def _inside(value: Tensor, constraint: Interval) -> Tensor:
    """A value that a constraint allows, far enough from its bounds to have a gradient."""
    low, high = constraint.lower_bound.to(value), constraint.upper_bound.to(value)
    margin = 0.1 * torch.minimum(high - low, low.abs().where(low != 0, value))
    return value.clamp(low + margin, high - 0.1 * (high - low).nan_to_num(posinf=0))


def _unit_if_constant(spread: Tensor) -> Tensor:
    return spread.where(spread > 10 * _SMALLEST, 1.0)

"""A kernel that is a sum of named parts: a base, and any trend, seasons and finer scale."""

import math
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from gpytorch.kernels import Kernel, MaternKernel, RQKernel, ScaleKernel
from linear_operator import to_dense
from torch import Tensor, nn

from lit_pso.core.tensors import register_optional
from lit_pso.gp.distance import smooth_distance
from lit_pso.gp.kernels import scaled_kernel

_DETUNING = 0.2  # A unit of a season's raw frequency, in cycles over the whole series.


class Structure(NamedTuple):
    """Which parts a kernel has, beside its rational quadratic base.

    Attributes:
        shared: Whether the base has one lengthscale for all inputs.
        linear: Whether there is a linear part.
        fine: Whether there is a second, rougher part with lengthscales of its own.
        trend: Whether there is a slow part along the time.
        seasons: The number of periodic parts along the time.
        time: The input that is the time.
    """

    shared: bool = False
    linear: bool = False
    fine: bool = False
    trend: bool = False
    seasons: int = 0
    time: int = 0

    @classmethod
    def of(cls, numbers: Tensor) -> Self:
        """From the numbers that a checkpoint holds. None at all is the base alone."""
        values: list[Any] = numbers.long().tolist()
        return cls(*values)


class DotKernel(Kernel):
    """k(x, x') = x . x' / D. Unlike GPyTorch's linear kernel it has no variance of its own."""

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        return ((x1 * x2).sum(-1) if diag else x1 @ x2.mT) / x1.shape[-1]


class SeasonKernel(Kernel):
    """A periodic pattern along one input, which may change slowly with all inputs.

        k(x, x') = exp(-2 sin^2(pi (t - t') / p) / w^2 - |(x - x') / l|^2 / 2)

    A period that is 1% wrong is out of step after 50 cycles, so it is learnt in units that shrink
    as the series gets longer.

    Args:
        time: The index of t.
    """

    has_lengthscale = True
    tuning: Tensor

    def __init__(self, time: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.time = time
        self.register_buffer("tuning", torch.ones(2, dtype=torch.float64))
        self.detuning, self.log_width = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))

    def tune(self, frequency: float, span: float, harmonic: int = 1) -> None:
        """Start from a frequency, for a series of this length, and sharp enough for a harmonic."""
        self.log_width.data.fill_(-math.log(harmonic))
        self.tuning.copy_(self.tuning.new_tensor([frequency, _DETUNING / span]))

    @property
    def frequency(self) -> Tensor:
        """1 / p."""
        return self.tuning[0] + self.tuning[1] * self.detuning

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        squares = smooth_distance(self._embed(x1), self._embed(x2), diag, square_dist=True)
        return (-squares / 2).exp()

    def _embed(self, x: Tensor) -> Tensor:
        angle = 2 * math.pi * self.frequency * x[..., self.time, None].double()
        circle = torch.cat([angle.sin(), angle.cos()], -1).to(x) / self.log_width.exp()
        return torch.cat([circle, x / self.lengthscale], -1)


class StructuredKernel(ScaleKernel):
    """A scaled base kernel plus the `extras` that a structure names, each with its own scale.

    Attributes:
        walk: Empty, or the (input, T, r) of a random walk that sets off at the time T. It adds
            r min(t - T, t' - T) to the covariance of later times, and nothing to earlier ones.

    Example:
        >>> list(StructuredKernel(2, Structure(linear=True, seasons=1)).parts)
        ['smooth', 'linear', 'season 1']
    """

    walk: Tensor

    def __init__(self, features: int, structure: Structure) -> None:
        base = scaled_kernel(
            features, partial(RQKernel, **{"ard_num_dims": 1} if structure.shared else {})
        )
        super().__init__(base.base_kernel, outputscale_constraint=base.raw_outputscale_constraint)
        self.structure = structure
        makers: dict[str, Any] = {
            "linear": structure.linear and DotKernel,
            "fine": structure.fine and partial(MaternKernel, nu=1.5),
            "trend": structure.trend and partial(MaternKernel, active_dims=[structure.time]),
        }
        for index in range(structure.seasons):
            makers[f"season {index + 1}"] = partial(SeasonKernel, time=structure.time)
        self.extras = nn.ModuleDict(
            {name: scaled_kernel(features, make) for name, make in makers.items() if make}
        )
        register_optional(self, "walk")

    @property
    def parts(self) -> dict[str, Any]:
        """Each part, as a function of two sets of inputs."""
        return {"smooth": super().forward, **self.extras}

    def forward(self, x1: Tensor, x2: Tensor, **params: Any) -> Tensor:
        first, *rest = (to_dense(part(x1, x2, **params)) for part in self.parts.values())
        if len(self.walk):
            rest.append(self._walked(x1, x2, params.get("diag", False)))
        return sum(rest, first)

    def _walked(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        time, start, rate = self.walk.to(x1).split(1)
        t1, t2 = ((x.index_select(-1, time.long()) - start).relu() for x in (x1, x2))
        return rate * (t1.minimum(t2)[..., 0] if diag else t1.minimum(t2.mT))

    def grown(self, features: int, **changes: Any) -> "StructuredKernel":
        """A copy with another structure, in which the parts that stay keep their values."""
        with self.raw_outputscale.device:
            kernel = StructuredKernel(features, self.structure._replace(**changes))
        for parameter in kernel.parameters():
            parameter.data = parameter.data.to(self.raw_outputscale.dtype)
        own = kernel.state_dict()
        kept = {k: v for k, v in self.state_dict().items() if k in own and v.shape == own[k].shape}
        kernel.load_state_dict(own | kept)
        return kernel

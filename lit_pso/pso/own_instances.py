"""Instances made from a user's functions: a target, its inverse, or two magnitudes.

Each function takes the (N, ...) points x and an (N,) tensor, and gives an (N,) tensor. It need not
be differentiable. On first use it is tried over a range of values, and refused if the forces would
have no stable balance.
"""

import inspect
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from lit_pso.core.errors import UserError
from lit_pso.pso.instance import ANYWHERE, Instance, Logistic, Points

# With Tensor as its result, the parser would refuse a function that has no annotations.
_Function = Callable[..., Any]

_SEARCHED = 45.0  # Roots are sought between plus and minus this.
_HALVINGS = 56
_TRIED_ROWS = 16
_SPAN = 5.0  # Log-ratios up to this must each have one balance.


def _solve(rising: Callable[[Tensor], Tensor], wanted: Tensor) -> Tensor:
    """Invert a rising function by bisection. Where it overflows to NaN counts as too far out."""
    guess, step = torch.zeros_like(wanted, dtype=torch.float64), _SEARCHED
    for _ in range(_HALVINGS):
        step /= 2
        value = rising(guess)
        too_high = torch.where(value.isnan(), guess > 0, value > wanted)
        guess = torch.where(too_high, guess - step, guess + step)
    return guess


def _call(function: _Function, x: Tensor | None, values: Tensor, *more: Tensor) -> Tensor:
    result = function(x, values, *more)
    result = torch.as_tensor(result, dtype=values.dtype, device=values.device)
    if result.shape not in ((), values.shape):
        raise UserError(
            f"Your function gave shape {tuple(result.shape)} for {len(values)} points. It must "
            "give one number for each."
        )
    return result.expand_as(values)


def _takes_three(function: _Function) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return sum(parameter.default is parameter.empty for parameter in parameters) == 3


def _refuse(wrong: Tensor, values: Tensor, problem: str) -> None:
    """Name the value nearest zero at which something is wrong, if there is one."""
    if wrong.any():
        value = min(values[wrong].tolist(), key=abs)
        raise UserError(f"The forces have no stable balance: {problem.format(f'{value:.3g}')}")


class _Own(Instance):
    needs_x = True
    _checked = False

    @abstractmethod
    def _check(self, x: Tensor | None, grid: Tensor) -> None:
        """Refuse the functions if they fail at one point, repeated for each value of the grid."""

    def _check_once(self, at: Points, like: Tensor) -> None:
        if not self._checked:
            grid = torch.linspace(-12, 12, 193, dtype=torch.float64, device=like.device)
            for row in [None] if at.x is None else at.x[:_TRIED_ROWS]:
                self._check(None if row is None else row.expand(len(grid), *row.shape), grid)
            self._checked = True


class Target(_Own):
    """The instance that learns T(x, z), with M^U = 1 / (1 + R) and M^D = R / (1 + R).

    Args:
        function: T(x, z), which must rise with the ratio z.

    Example:
        >>> root = Target(lambda x, z: z.sqrt())
        >>> root.magnitudes(torch.tensor([2.0]))  # In balance where z is 4.
        (tensor([0.2000]), tensor([0.8000]))
    """

    def __init__(self, function: _Function) -> None:
        super().__init__()
        self.function = function

    def log_magnitudes(self, surface: Tensor, at: Points) -> tuple[Tensor, Tensor]:
        log_ratio = _solve(lambda h: self.target(h, at), surface).to(surface.dtype)
        return logsigmoid(-log_ratio), logsigmoid(log_ratio)

    def target(self, log_ratio: Tensor, at: Points = ANYWHERE) -> Tensor:
        self._check_once(at, log_ratio)
        return _call(self.function, at.x, log_ratio.exp())

    def linked(self) -> Instance:
        return Logistic()

    def _check(self, x: Tensor | None, grid: Tensor) -> None:
        z = (grid * _SPAN / grid[-1]).exp()
        heights = _call(self.function, x, z)
        _refuse(~heights.isfinite(), z, "T is not finite at z = {}.")
        rise = heights.diff()
        _refuse(rise < 0, z[1:], "T falls as z passes {}. If it falls throughout, learn -T.")
        _refuse(rise == 0, z[1:], "T is flat around z = {}, and must rise strictly.")


class Magnitudes(_Own):
    """The instance with the given magnitudes. Their ratio M^D / M^U must rise with f.

    Args:
        up: M^U(x, f), positive between `low` and `high`. With a third parameter it is
            M^U(x, f, log_down), and also gets log P^D.
        down: M^D, likewise.
        low: The surface stays above this.
        high: The surface stays below this.
        bounded: As in `Instance`.

    Example:
        >>> cube = Magnitudes(lambda x, f: 1 / f, lambda x, f: f**2, low=0)
        >>> cube.target(torch.tensor([8.0]).log())
        tensor([2.])
    """

    def __init__(
        self,
        up: _Function,
        down: _Function,
        low: float | None = None,
        high: float | None = None,
        bounded: bool = False,
    ) -> None:
        super().__init__(bounded)
        if low is not None and high is not None and not low < high:
            raise UserError(f"low is {low}, and must be below high, which is {high}.")
        self.up, self.down, self.low, self.high = up, down, low, high
        self._sees_down = {function: _takes_three(function) for function in (up, down)}
        self.needs_down_density = any(self._sees_down.values())

    def log_magnitudes(self, surface: Tensor, at: Points) -> tuple[Tensor, Tensor]:
        self._check_once(at, surface)
        up, down = self._both(surface, at)
        return up.log(), down.log()

    def target(self, log_ratio: Tensor, at: Points = ANYWHERE) -> Tensor:
        """T, found by bisection, so with no gradient."""
        place = _solve(lambda u: self.log_ratio(self._in_range(u), at), log_ratio)
        return self._in_range(place).to(log_ratio.dtype)

    def _both(self, surface: Tensor, at: Points) -> tuple[Tensor, Tensor]:
        log_down = [torch.zeros_like(surface) + at.log_down] if self.needs_down_density else []
        up, down = (
            _call(function, at.x, surface, *log_down * self._sees_down[function])
            for function in (self.up, self.down)
        )
        return up, down

    def _in_range(self, place: Tensor) -> Tensor:
        """A rising map from the real line onto the surface's range."""
        if self.low is None:
            return place.sinh() if self.high is None else self.high - (-place).exp()
        if self.high is None:
            return self.low + place.exp()
        return self.low + (self.high - self.low) * place.sigmoid()

    def _check(self, x: Tensor | None, grid: Tensor) -> None:
        f = self._in_range(grid)
        up, down = self._both(f, Points(x))
        undefined = (up.isnan() | down.isnan()) & (f.abs() < 100)
        remedy = "Keep the surface to where both are positive, with `low` and `high`."
        _refuse((up < 0) | (down < 0) | undefined, f, f"a force is not positive at {{}}. {remedy}")
        log_ratio = down.log() - up.log()
        rise, within = log_ratio.diff(), log_ratio[1:].abs() < _SPAN
        falls = "R = M^D / M^U falls as f passes {}, so the forces drive the surface away."
        _refuse(rise < -1e-9, f[1:], falls)
        ends = torch.stack([*log_ratio[~log_ratio.isnan()].aminmax()])
        short = torch.stack([ends[0] > -1, ends[1] < 1])
        _refuse(short, ends.exp(), "R = M^D / M^U stops at {}, and ratios go beyond that.")
        _refuse((rise <= 0) & within, f[1:], "R = M^D / M^U is flat around f = {}, and must rise.")


def _one(x: Tensor, surface: Tensor) -> Tensor:
    return torch.ones_like(surface)


class InverseTarget(Magnitudes):
    """The instance whose target has the inverse R, with M^U = 1 / (1 + R) and M^D = R / (1 + R).

    Args:
        function: R(x, f), the ratio z for which f is the answer. It must rise with f.
        low: The surface stays above this.
        high: The surface stays below this.
    """

    def __init__(
        self,
        function: _Function,
        low: float | None = None,
        high: float | None = None,
    ) -> None:
        super().__init__(_one, function, low, high, bounded=True)

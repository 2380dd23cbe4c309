"""Keeping a regression's means true to its target's average and to its sign."""

import math

import torch
from torch import Tensor, nn

from lit_pso.core.tensors import register_optional

_NEWTON_STEPS = 20


class Balance(nn.Module):
    """The map max(floor, mean + shift unit), under which means average to the target's average.

    A likelihood that misjudges the noise's shape biases the means, and so does a floor. Until it is
    fitted, the map changes nothing.

    Attributes:
        floor: For each target, 0 if it was never negative, and otherwise minus infinity.
        shift: For each target, in a unit that the model gives for each row.

    Example:
        >>> y, means = torch.tensor([[0.0], [0.0], [3.0]]), torch.tensor([[-1.0], [1.0], [3.0]])
        >>> balance = Balance()
        >>> balance.start(y)
        >>> balance.fit(means, y)
        >>> balance(means).flatten().tolist()
        [0.0, 0.5, 2.5]
    """

    floor: Tensor
    shift: Tensor

    def __init__(self) -> None:
        super().__init__()
        register_optional(self, "floor")
        register_optional(self, "shift")

    def start(self, y: Tensor) -> None:
        """Take the floor from all the (N, C) training targets, and shift nothing."""
        self.floor = torch.where((y >= 0).all(0), 0.0, -math.inf).to(self.floor)
        self.shift = torch.zeros_like(self.floor)

    @torch.no_grad()
    def fit(
        self,
        means: Tensor,
        y: Tensor,
        unit: Tensor | float = 1.0,
        weight: Tensor | None = None,
        average: Tensor | None = None,
    ) -> None:
        """Choose the shift.

        Args:
            means: The model's own (N, C) means at some training rows.
            y: Their targets.
            unit: How far a shift of 1 moves each mean.
            weight: The rows' (N,) weights.
            average: The average of all training targets, if the rows are a sample of them. A bias
                that the sample's luck could explain is then left alone.
        """
        share = torch.ones_like(y[:, 0]) if weight is None else weight
        share, means, y = (share / share.sum()).double(), means.double(), y.double()
        goal = share @ y
        if average is not None:
            # The sample's luck carries over to its errors as far as the model cannot foresee it.
            unforeseen = (share @ ((y - means) * (y - goal))) / (share @ (y - goal).square())
            unforeseen, now = unforeseen.nan_to_num().clamp(0, 1), share @ self.bounded(means)
            luck = y - means - unforeseen * y
            error = (share[:, None] * (luck - share @ luck)).norm(dim=0)
            goal = goal.lerp(average.to(goal), unforeseen)
            goal = goal.where((goal - now).abs() > 3 * error, now)
        units = torch.ones_like(means) * unit
        shift = (goal - share @ means) / (share @ units)
        for _ in range(_NEWTON_STEPS):
            bounded = self.bounded(moved := means + shift * units)
            slope = share @ (units * (bounded == moved))
            shift = shift + ((goal - share @ bounded) / slope).where(slope > 0, 0)
        self.shift = shift.nan_to_num(0, 0, 0).to(self.shift)

    def forward(self, means: Tensor, unit: Tensor | float = 1.0) -> Tensor:
        """The balanced (..., C) means."""
        return self.bounded(means + self.shift * unit if len(self.shift) else means)

    def bounded(self, values: Tensor) -> Tensor:
        """(..., C) values of the target, such as quantiles, raised to the floor."""
        return values.maximum(self.floor) if len(self.floor) else values

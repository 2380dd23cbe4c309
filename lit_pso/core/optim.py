"""Learning-rate schedules, several optimisers as one, and the gradient descent of a warm start."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_pso.core.progress import tracked


def warmup_cosine(done: float) -> float:
    """The learning rate's multiplier: a linear rise over the first 5%, then a cosine to zero."""
    return min(1.0, done / 0.05) * 0.5 * (1 + math.cos(math.pi * done))


def warmup_linear(done: float) -> float:
    """The same rise, then a straight line to zero."""
    return min(done / 0.05, (1 - done) / 0.95)


class JointOptimizer(Optimizer):
    """Several optimisers of one loss as one, such as Adam beside natural gradients.

    Lightning's clipping, accumulation, schedulers and weight averaging all need a single optimiser.
    A group that is added later goes to the first.

    Example:
        >>> a, b = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))
        >>> (a + b).backward()
        >>> JointOptimizer(torch.optim.SGD([a], 0.5), torch.optim.SGD([b], 1.0)).step()
        >>> a.item(), b.item()
        (0.5, 0.0)
    """

    def __init__(self, *members: Optimizer) -> None:
        groups = [
            g | {"member": i} for i, member in enumerate(members) for g in member.param_groups
        ]
        super().__init__(groups, members[0].defaults | {"member": 0})
        self.members = members

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for index, member in enumerate(self.members):
            member.state = self.state
            member.param_groups = [g for g in self.param_groups if g["member"] == index]
            member.step()
        return loss


def descend(
    name: str,
    loss: Callable[[], Tensor],
    optimizer: Optimizer,
    steps: int,
    lr_factor: Callable[[float], float] = warmup_cosine,
    max_grad_norm: float | None = None,
    score: Callable[[float], float] | None = None,
    scorings: int = 10,
    patience: int = 4,
) -> None:
    """Descend a loss in a plain loop, as a warm start may. Frozen parameters are thawed for it.

    Args:
        name: What the progress bar calls it.
        loss: Gives the loss of a step.
        optimizer: Holds the parameters, and their peak learning rates.
        steps: How many to take.
        lr_factor: The rates' multiplier, given the share of the steps that is done.
        max_grad_norm: Scale the gradient down to this norm where it is longer.
        score: Gives a held-out score, from the share of the steps that is done. The parameters
            end as they were when it was highest.
        scorings: How often it is asked, with 20 steps between at the least.
        patience: End after so many scores in a row that are not the highest.

    Example:
        >>> x = nn.Parameter(torch.zeros(()))
        >>> descend("x", lambda: (x - 2) ** 2, torch.optim.SGD([x], 0.3), 50)
        >>> round(x.item(), 3)
        2.0
    """
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    frozen = [p for p in parameters if not p.requires_grad]
    rates, every = [group["lr"] for group in optimizer.param_groups], max(20, steps // scorings)
    best, best_step, kept = -math.inf, 0, list[Tensor]()
    for parameter in frozen:
        parameter.requires_grad_(True)
    for step in tracked(range(steps), name):
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * lr_factor((step + 0.5) / steps)
        with torch.enable_grad():
            loss().backward(inputs=parameters)
        if max_grad_norm:
            nn.utils.clip_grad_norm_(parameters, max_grad_norm, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        if score and ((step + 1) % every == 0 or step + 1 == steps):
            with torch.no_grad():
                if (value := score(step / steps)) > best:
                    best, best_step, kept = value, step, [p.clone() for p in parameters]
            if step - best_step >= patience * every:
                break
    with torch.no_grad():
        for parameter, value_then in zip(parameters, kept, strict=False):
            parameter.copy_(value_then)
    for parameter in frozen:
        parameter.requires_grad_(False)

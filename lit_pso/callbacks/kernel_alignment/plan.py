"""Choosing how many points, outputs and directions a snapshot of the kernel can afford."""

import math
import time
from typing import NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer
from torch import Tensor, nn

from lit_pso.modules import BaseModule
from lit_pso.modules.trainers import callbacks_of
from lit_pso.ntk import KernelProbe, points
from lit_pso.ntk.outputs import Output, Outputs, undisturbed
from lit_pso.ntk.routes import route_of

PILOT_ROWS = 16
_SHARE = 0.03  # Of the run, for each of the first snapshot and the last.
_LEAST_SECONDS, _UNKNOWN_SECONDS = 2.0, 300.0
_FEWEST_POINTS, _SKETCH = 64, 32
# In one point's forward and backward passes: what each point costs, and the routes' checks in all.
_EXACT, _SKETCHED, _ONCE, _CHECKS = 4.0, 2.0, 1.0, 64.0


class Choices(NamedTuple):
    """What the user has fixed. None leaves one open, and a sketch of 0 is the exact kernel."""

    points: int | None
    output: Output
    sketch: int | None


class Pilot(NamedTuple):
    """What a few passes through a network showed.

    Attributes:
        seconds: Of one point's forward and backward pass, within a batch.
        outputs: How many the network has.
        slow_seconds: Of a point's pass by itself, if some parameters need that, and otherwise 0.
    """

    seconds: float
    outputs: int
    slow_seconds: float = 0.0


class Plan(NamedTuple):
    """The settings of a run's snapshots.

    Attributes:
        entries: How many entries of each term of the loss to look at.
    """

    points: int
    output: Output
    sketch: int | None
    entries: int = 32

    def __str__(self) -> str:
        outputs = {"trace": "all outputs", "mix": "a random mix of the outputs"}
        route = f"sketched in {self.sketch} directions" if self.sketch else "exact"
        output = outputs.get(str(self.output), f"output {self.output}")
        return f"{self.points} points, {output}, {route}"


def plan(
    trainer: Trainer, probe: KernelProbe, choices: Choices, count: int, batch_rows: int
) -> Plan:
    """The best snapshot within the budget: first fewer outputs, then a sketch, then fewer points.

    Args:
        trainer: Tells how long the run will be.
        probe: Some points to time.
        choices: What it may not change.
        count: The most points.
        batch_rows: The points in a training step.
    """
    (seconds, outputs, slow_seconds), (_, output, sketch) = _pilot(probe), choices
    budget = max(_LEAST_SECONDS, _SHARE * _run_seconds(trainer, seconds * batch_rows))
    first: Output = "trace" if output is None else output
    last: Output = "mix" if output is None and outputs > 1 else first
    rough = _SKETCH if sketch is None else sketch or None
    plans = [
        Plan(count, first, sketch or None),
        Plan(count, last, sketch or None),
        Plan(count, last, rough),
    ]
    while choices.points is None and plans[-1].points > _FEWEST_POINTS:
        plans.append(Plan(max(_FEWEST_POINTS, plans[-1].points * 3 // 4), last, rough))

    def cost(plan: Plan) -> float:
        each_output = seconds * (_SKETCHED if plan.sketch else _EXACT) + slow_seconds
        each_point = seconds * _ONCE + each_output * (outputs if plan.output == "trace" else 1)
        return seconds * _CHECKS + plan.points * each_point

    chosen = next((plan for plan in plans if cost(plan) <= budget), plans[-1])
    return chosen._replace(entries=min(32, max(2, int(budget / (10 * seconds * batch_rows)))))


def _pilot(probe: KernelProbe) -> Pilot:
    net, rows = Outputs(probe.net, "trace", probe.inputs), points.indices(probe.inputs)[:PILOT_ROWS]
    with undisturbed(probe.net, rows.device):
        seconds, outputs = _timed_pass(net, rows)
        slow_seconds = _timed_pass(net, rows[:1])[0] if _has_slow_parameters(probe.net) else 0.0
    return Pilot(seconds / len(rows), outputs, slow_seconds)


def _timed_pass(net: Outputs, rows: Tensor) -> tuple[float, int]:
    """The least seconds of a forward and backward pass, and the number of outputs."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 5 and sum(times) < 0.05):
        start, values = time.perf_counter(), net(rows)
        if values.requires_grad:
            torch.autograd.grad(values.sum(), list(net.trainable().values()), allow_unused=True)
        torch.get_device_module(rows.device).synchronize()
        times.append(time.perf_counter() - start)
    return min(times), values.shape[1]


def _has_slow_parameters(net: nn.Module) -> bool:
    """Whether some are tied, or belong to a layer of a kind that has no quick route."""
    owners = [m for m in net.modules() for p in m.parameters(recurse=False) if p.requires_grad]
    tied = len(owners) > sum(p.requires_grad for p in net.parameters())
    return tied or not all(map(route_of, owners))


def _run_seconds(trainer: Trainer, step_seconds: float) -> float:
    """The time that the run has left, by its steps or its `max_time`, whichever ends it first."""
    steps = trainer.estimated_stepping_batches - trainer.global_step
    if isinstance(module := trainer.lightning_module, BaseModule):  # It may end the fit itself.
        steps = module.total_steps - module.steps_done
    limits = [timer.time_remaining() for timer in callbacks_of(trainer, Timer)]
    if 0 <= steps < math.inf:
        limits.append(steps * trainer.accumulate_grad_batches * step_seconds)
    return min((limit for limit in limits if limit is not None), default=_UNKNOWN_SECONDS)

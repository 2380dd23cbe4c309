"""Choosing how many points, outputs and directions a snapshot of the kernel can afford."""

import math
import time
from typing import NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer

from lit_pso.loop.trainer_checks import callbacks_of
from lit_pso.ntk import KernelProbe, points
from lit_pso.ntk.outputs import Output, Outputs, undisturbed

_SHARE = 0.025  # Of the run, for each of the first snapshot and the last.
_LEAST_SECONDS, _UNKNOWN_SECONDS = 2.0, 300.0
_PILOT_ROWS, _FEWEST_POINTS, _SKETCH = 16, 64, 32
# What a point costs, in forward and backward passes of its own.
_EXACT, _SKETCHED, _ONCE = 4.0, 2.0, 1.0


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
    trainer: Trainer, probe: KernelProbe, wanted: Plan, batch_rows: int, keep_points: bool
) -> Plan:
    """The best snapshot within the budget: first fewer outputs, then a sketch, then fewer points.

    Args:
        trainer: Tells how long the run will be.
        probe: Some points to time.
        wanted: The most points, and the user's choices. None leaves one open; sketch 0 is exact.
        batch_rows: The points in a training step.
        keep_points: Whether the user chose their number.
    """
    (seconds, outputs), (count, output, sketch, _) = _pilot(probe), wanted
    budget = max(_LEAST_SECONDS, _SHARE * _run_seconds(trainer, seconds * batch_rows))
    first: Output = "trace" if output is None else output
    last: Output = "mix" if output is None and outputs > 1 else first
    rough = _SKETCH if sketch is None else sketch or None
    plans = [
        Plan(count, first, sketch or None),
        Plan(count, last, sketch or None),
        Plan(count, last, rough),
    ]
    while not keep_points and plans[-1].points > _FEWEST_POINTS:
        plans.append(Plan(max(_FEWEST_POINTS, plans[-1].points * 3 // 4), last, rough))

    def cost(plan: Plan) -> float:
        passes = (_SKETCHED if plan.sketch else _EXACT) * (outputs if plan.output == "trace" else 1)
        return seconds * plan.points * (_ONCE + passes)

    chosen = next((plan for plan in plans if cost(plan) <= budget), plans[-1])
    return chosen._replace(entries=min(32, max(2, int(budget / (10 * seconds * batch_rows)))))


def _pilot(probe: KernelProbe) -> tuple[float, int]:
    """The seconds of one point's forward and backward pass, and the number of outputs."""
    net, device = Outputs(probe.net, "trace", probe.inputs), points.tensors(probe.inputs)[0].device
    rows = torch.arange(min(_PILOT_ROWS, points.count(probe.inputs)), device=device)
    times: list[float] = []
    with undisturbed(probe.net, device):
        while len(times) < 2 or (len(times) < 5 and sum(times) < 0.05):
            start, values = time.perf_counter(), net(rows)
            if values.requires_grad:
                torch.autograd.grad(values.sum(), list(net.trainable().values()), allow_unused=True)
            torch.get_device_module(device).synchronize()
            times.append(time.perf_counter() - start)
    return min(times) / len(rows), values.shape[1]


def _run_seconds(trainer: Trainer, step_seconds: float) -> float:
    steps = trainer.estimated_stepping_batches
    limits = [timer.time_remaining() for timer in callbacks_of(trainer, Timer)]
    if 0 <= steps < math.inf:
        limits.append(
            (steps - trainer.global_step) * trainer.accumulate_grad_batches * step_seconds
        )
    return min((limit for limit in limits if limit is not None), default=_UNKNOWN_SECONDS)

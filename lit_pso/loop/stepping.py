"""Taking a phase's steps: without waits, compiled on request, and guarded against failures."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lit_pso.core.errors import UserError
from lit_pso.core.phase import Phase
from lit_pso.core.waits import without_waits
from lit_pso.loop.compiling import CompiledStep, Scalars
from lit_pso.loop.modes import users_layers_in_eval

_MOST_FAILURES = 4  # By then a factorisation has had its largest jitter.


class Steps:
    """The steps of one phase.

    Attributes:
        reporting: Whether `report` keeps the scalars of this step.
    """

    def __init__(self, phase: Phase, model: LightningModule) -> None:
        self.phase, self.model, self.reporting = phase, model, False
        self._scalars: Scalars = {}
        self._compiled: CompiledStep | None = None
        self._failures: Tensor | None = None
        if phase.guarded:
            failures = torch.as_tensor(phase.state.get("failures", 0.0), device=model.device)
            self._failures = phase.state["failures"] = failures

    def compile(self, parameters: Sequence[Tensor]) -> None:
        """Have the steps from now on run as a compiled graph."""
        if self.model.trainer.precision == "16-mixed":
            raise UserError("A compiled step cannot scale its gradients. Use bf16-mixed precision.")
        self._compiled = CompiledStep(self._reported_step, parameters, self.model)

    def work(self) -> Any:
        """The context in which a step, and the making of its input, run."""
        if self.phase.descends:
            return without_waits(self._failures)
        return users_layers_in_eval(self.model)

    def take(self, inputs: Any, index: int) -> Tensor | None:
        """Take a step, and give its loss if it has one."""
        inputs = self.phase.prepare(inputs, index)
        if self._compiled is None:
            return self.phase.step(inputs, index)
        loss, scalars = self._compiled(inputs, index)
        self.report({k: torch.as_tensor(v).clone() for k, v in scalars.items() if self.reporting})
        return loss

    def report(self, scalars: Mapping[str, Tensor | float]) -> None:
        """Keep scalars to log, if this is a step that logs."""
        if self.reporting:
            self._scalars |= scalars

    def pop_scalars(self) -> Scalars:
        """What has been reported since the last call."""
        scalars, self._scalars = self._scalars, {}
        return scalars

    def check_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Zero the gradients of a guarded step that failed, and clip them as the phase asks.

        A NaN on one device has reached all through the gradients' average, so they agree.
        """
        gradients = [p.grad for p in parameters if p.grad is not None]
        if self._failures is not None and gradients:
            failed = ~torch.nn.utils.get_total_norm(gradients).isfinite()
            self._failures += failed
            for gradient in gradients:
                gradient.masked_fill_(failed, 0)
        if self.phase.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(parameters, self.phase.max_grad_norm, foreach=True)

    def keep_failing(self) -> bool:
        """Whether more steps have failed than jitter can mend. This waits for the device."""
        return self._failures is not None and bool(self._failures > _MOST_FAILURES)

    def _reported_step(self, inputs: Any, index: Any) -> tuple[Tensor, Scalars]:
        reporting, self.reporting = self.reporting, True
        loss, self.reporting = self.phase.step(inputs, index), reporting
        assert loss is not None
        return loss, self.pop_scalars()

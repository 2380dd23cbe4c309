"""Telling the maths that it runs in a gradient step, which must not wait for the device.

A wait is any operation whose result the host needs, such as `bool(tensor)`, a boolean index, or the
error check of a factorisation. A GPU stands idle after each, and none can be compiled. So inside a
step, code skips its checks of values, and a fault shows as a NaN at the next validation.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from lit_pso.core.precision import in_full_precision

_MOST_FAILURES = 4  # By then a factorisation has had its largest jitter.
_STEP: ContextVar[tuple[Tensor | None] | None] = ContextVar("step", default=None)


@contextmanager
def without_waits(failures: Tensor | None = None) -> Iterator[None]:
    """Mark a gradient step. A caller that skips failed ones gives their count, on the device."""
    token = _STEP.set((failures,))
    try:
        yield
    finally:
        _STEP.reset(token)


def host_sync_allowed() -> bool:
    """Whether code may read a value back from the device."""
    return _STEP.get() is None


def failed_steps() -> Tensor | None:
    """How many steps have been skipped so far, if this one too would be skipped for a NaN."""
    step = _STEP.get()
    return step[0] if step else None


class StepGuard:
    """Skips a GP's gradient step that fails, and has the later ones factorise with more jitter.

    A NaN on one device reaches all through the gradients' average, so they skip the same steps.
    """

    def __init__(self) -> None:
        self._failures: Tensor | None = None

    @contextmanager
    def __call__(self, device: torch.device) -> Iterator[None]:
        """The context of a guarded step: in full precision, and without waits."""
        if self._failures is None:
            self._failures = torch.zeros((), device=device)
        with in_full_precision(), without_waits(self._failures):
            yield

    def skip_if_failed(self, parameters: Iterable[Tensor]) -> None:
        """Zero the gradients if any is not finite. It does nothing where no step was guarded."""
        if self._failures is None:
            return
        if gradients := [p.grad for p in parameters if p.grad is not None]:
            failed = ~torch.nn.utils.get_total_norm(gradients).isfinite()
            self._failures += failed
            for gradient in gradients:
                gradient.masked_fill_(failed, 0)

    def keeps_failing(self) -> bool:
        """Whether more steps have failed than jitter can mend. This waits for the device."""
        return self._failures is not None and bool(self._failures > _MOST_FAILURES)

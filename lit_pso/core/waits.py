"""Telling the maths that it runs in a gradient step, which must not wait for the device.

A wait is any operation whose result the host needs, such as `bool(tensor)`, a boolean index, or the
error check of a factorisation. A GPU stands idle after each, and none can be compiled. So inside a
step, code skips its checks of values, and a fault shows as a NaN at the next validation.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

_STEP: ContextVar[tuple[Tensor | None] | None] = ContextVar("step", default=None)


@contextmanager
def without_waits(failures: Tensor | None = None) -> Iterator[None]:
    """Mark a gradient step. A caller that skips failed ones gives their count, on the device."""
    token = _STEP.set((failures,))
    try:
        yield
    finally:
        _STEP.reset(token)


def may_wait() -> bool:
    """Whether code may read a value back from the device."""
    return _STEP.get() is None


def failed_steps() -> Tensor | None:
    """How many steps have been skipped so far, if this one too would be skipped for a NaN."""
    step = _STEP.get()
    return step[0] if step else None

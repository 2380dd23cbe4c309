"""When to take a snapshot of the kernel."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SHARE = 0.06
_GROWTH = 1.25
_SPACING = 50


class Schedule:
    """The steps of one run at which a snapshot is due. The first one asked about always is.

    Given `every_n_steps`, so is each multiple of it. Otherwise the gaps grow with the run, since a
    kernel changes fastest early on, and a snapshot waits until it and a final one would keep all
    of them within 6% of the run's time so far.

    Example:
        >>> schedule = Schedule(every_n_steps=4)
        >>> with schedule.taking(step=3):
        ...     pass
        >>> [step for step in range(3, 10) if schedule.due(step)]
        [4, 8]
    """

    def __init__(self, every_n_steps: int | None, clock: Callable[[], float] | None = None) -> None:
        self.every_n_steps = every_n_steps
        self.steps: list[int] = []
        self._clock = clock or time.perf_counter
        self._start = self._clock()
        self._spent = self._latest_cost = 0.0

    def due(self, step: int) -> bool:
        """Tell whether to take a snapshot before this step."""
        if not self.steps:
            return True
        first, last = self.steps[0], self.steps[-1]
        if self.every_n_steps is not None:
            return step != last and step % self.every_n_steps == 0
        return (
            step % _SPACING == 0
            and step - first > _GROWTH * (last - first)
            and self._spent + 2 * self._latest_cost <= _SHARE * (self._clock() - self._start)
        )

    @contextmanager
    def taking(self, step: int) -> Iterator[None]:
        """Record a snapshot and what it cost."""
        start = self._clock()
        yield
        self._latest_cost = self._clock() - start
        self._spent += self._latest_cost
        self.steps.append(step)

"""Progress bars, and a time limit, for the long loops of a warm start."""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from tqdm.auto import tqdm

_T = TypeVar("_T")

_WATCH: ContextVar[tuple[bool, Callable[[], bool]]] = ContextVar("watch", default=(False, bool))


def bar(*args: Any, **options: Any) -> tqdm:
    """A progress bar that writes little to a log file."""
    return tqdm(
        *args, dynamic_ncols=True, mininterval=0.2 if sys.stderr.isatty() else 10, **options
    )


@contextmanager
def watched(shown: bool, out_of_time: Callable[[], bool]) -> Iterator[None]:
    """Say whether the `tracked` loops inside show their bars, and when they must end early."""
    token = _WATCH.set((shown, out_of_time))
    try:
        yield
    finally:
        _WATCH.reset(token)


def tracked(items: Collection[_T], name: str) -> Iterator[_T]:
    """The items of a loop that leaves a usable result after each. It always gives the first."""
    shown, out_of_time = _WATCH.get()
    for item in bar(items, desc=f"{name:<15}", unit="step", delay=1) if shown else items:
        yield item
        if out_of_time():
            return

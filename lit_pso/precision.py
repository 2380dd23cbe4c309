"""Keeping mixed precision away from algebra that cannot stand it."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

_P = ParamSpec("_P")
_T = TypeVar("_T")


def without_autocast(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Switch autocast off inside a function. In half precision, solves fail and densities drift."""

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return function(*args, **kwargs)

    return wrapper

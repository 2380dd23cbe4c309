"""Keeping reduced precision away from algebra that cannot stand it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import ParamSpec, TypeVar

import torch

_P = ParamSpec("_P")
_T = TypeVar("_T")


@contextmanager
def _autocast_off() -> Iterator[None]:
    gpu = torch.accelerator.current_accelerator() or torch.device("cuda")
    with ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", gpu.type)):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def without_autocast(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Switch autocast off inside a function. In half precision, solves fail and densities drift."""
    return _autocast_off()(function)


def full_precision(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Run a function `in_full_precision`."""
    return in_full_precision()(function)


@contextmanager
def in_full_precision() -> Iterator[None]:
    """Switch off autocast, and TF32 or bfloat16 inside float32 products, for GP algebra.

    A GP's variance is a small difference of large products, so it needs all their digits.
    """
    with exact_products(), _autocast_off():
        yield


@contextmanager
def exact_products(convolutions: bool = False) -> Iterator[None]:
    """Keep TF32 and bfloat16 out of float32 products, and on request out of cuDNN's."""
    backends = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    backends += [torch.backends.cudnn.conv] if convolutions and torch.cuda.is_available() else []  # type: ignore[attr-defined]
    rounding = {b: b.fp32_precision for b in backends if b.fp32_precision in ("tf32", "bf16")}
    for backend in rounding:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, precision in rounding.items():
            backend.fp32_precision = precision

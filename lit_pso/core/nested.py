"""The tensors within tuples, lists, dicts and dataclasses, to any depth."""

from collections.abc import Callable
from typing import Any

from lightning_utilities import apply_to_collection
from torch import Tensor


def mapped(x: Any, function: Callable[[Tensor], Any]) -> Any:
    """The same structure, with a function applied to each tensor."""
    return apply_to_collection(x, Tensor, function)


def tensors(x: Any) -> list[Tensor]:
    """The tensors in it, in order."""
    found: list[Tensor] = []
    mapped(x, found.append)
    return found

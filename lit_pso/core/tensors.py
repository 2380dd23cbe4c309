"""Making, thinning and resizing tensors."""

import functools
import math
from collections.abc import Mapping
from numbers import Real

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from lit_pso.core.errors import UserError


def as_tensor(values: Tensor | ArrayLike) -> Tensor:
    """A tensor from an array, a dataframe or a list, whose floats torch would round to float32."""
    if isinstance(values, Tensor):
        return values
    array = np.array(values, order="C")
    if (
        array.dtype == object
    ):  # A dataframe with nullable columns, or with columns of several types.
        array = np.array(array.tolist())
    if array.dtype.kind not in "biuf":
        odd = (cell for cell in np.array(values, object).flat if not isinstance(cell, Real))
        raise UserError(f"Expected numbers, not {next(odd, array.dtype)!r}. Encode it or drop it.")
    return torch.from_numpy(array)


def thinned(rows: Tensor, most: int) -> Tensor:
    """Evenly spaced rows, so many at most."""
    return rows[:: math.ceil(len(rows) / most)]


def chunks(rows: Tensor, size: int) -> tuple[Tensor, ...]:
    """`rows.split(size)`, but whole under `torch.export`, so that the batch size stays free."""
    return (rows,) if torch.compiler.is_exporting() else rows.split(size)


def even_steps(rows: int, count: int, device: torch.device) -> Tensor:
    """The indices of exactly `count` of so many rows, or of all, at steps as even as can be."""
    count = min(rows, count)
    return torch.arange(count, device=device) * rows // count


def nanmedian(x: Tensor, dim: int) -> Tensor:
    """The values of `x.nanmedian(dim)`, which CUDA refuses in deterministic mode.

    Example:
        >>> nanmedian(torch.tensor([[4.0, math.nan, 1.0], [3.0, 9.0, 5.0]]), 1)
        tensor([1., 5.])
    """
    missing, middle = x.isnan(), (x.shape[dim] - 1) // 2
    rank = ((~missing).sum(dim, keepdim=True) - 1).clamp_min(0) // 2
    # NaN ranks last. Enough of them go first to put the median in the middle, with no sort or wait.
    first = missing & (missing.cumsum(dim) <= middle - rank)
    return x.masked_fill(first, -math.inf).kthvalue(middle + 1, dim).values


def resize_buffers(module: nn.Module, state: Mapping[str, Tensor], prefix: str, *_: object) -> None:
    """A hook before loading a state dict, for a module whose fit decides its buffers' shapes."""
    for name, buffer in module.named_buffers(recurse=False):
        setattr(module, name, buffer.new_empty(state.get(prefix + name, buffer).shape))


def register_optional(module: nn.Module, name: str) -> None:
    """Add a float64 buffer that is empty unless a fit fills it, or a state dict has it."""
    module.register_buffer(name, torch.empty(0, dtype=torch.float64))
    module.register_load_state_dict_pre_hook(functools.partial(_load_optional, name))


def _load_optional(
    name: str, module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object
) -> None:
    buffer = module.get_buffer(name)
    setattr(
        module, name, buffer.new_empty(state.setdefault(prefix + name, buffer.new_empty(0)).shape)
    )

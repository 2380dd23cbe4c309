"""From the batch of a user's loader, be it a tensor, a tuple or a dict, to a `Batch`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lit_pso.core.errors import UserError
from lit_pso.core.tensors import as_tensor
from lit_pso.data.batch import Batch

# What a model calls the parts of a batch, in a tuple's order. A key also says how its part is read:
# an `image` keeps its shape, a `target` is numbers, a `label` is classes, and `y` goes by dtype.
Keys = tuple[str, ...]
TWO_SAMPLES = "numerator", "denominator"

_INPUTS = "x", "input", "inputs", "features", "image", "images", "pixel_values"
_OUTPUTS = "y", "target", "targets", "label", "labels"
_SPELLINGS = dict.fromkeys(("x", "image", "numerator"), _INPUTS) | dict.fromkeys(
    ("y", "target", "label", "denominator"), _OUTPUTS
)


def parts_of(batch: Any, keys: Keys) -> list[Tensor]:
    """The tensors that the keys name, or the first alone if the batch has no more."""
    if isinstance(batch, Batch):
        batch = [part for part in (batch.x, batch.y) if part is not None]
    elif isinstance(batch, Mapping):
        batch = _by_name(batch, keys)
    elif not isinstance(batch, list | tuple):
        batch = [batch]
    if len(batch) > len(keys) > 1:
        raise UserError(f"A batch has {len(batch)} parts, and this model takes {keys}.")
    parts = [as_tensor(part).detach() for part in batch[: len(keys)]]
    if (
        len(batch) > len(keys)
        and parts[0].ndim == 1
        and parts[0].dtype == as_tensor(batch[1]).dtype
    ):
        raise UserError("A batch is a list of single columns. Make each row one tensor.")
    for key, part in zip(keys, parts, strict=False):
        if not part.ndim or not part.isfinite().all():
            raise UserError(f"A batch's {key} must be rows of numbers, without NaN or infinity.")
    return parts


def as_batch(batch: Any, keys: Keys) -> Batch:
    """A loader's batch, with any conditions as the first columns of `x`."""
    x, *rest = parts_of(batch, keys)
    if keys[0] == "image" or (keys[0] == "numerator" and x.ndim == 4):
        x = x[:, None] if x.ndim == 3 else x
    else:
        x = as_matrix(x)
    if not rest:
        return Batch(x)
    if len(y := rest[0]) != len(x):
        raise UserError(f"A batch has {len(x)} rows of {keys[0]}, but {len(y)} of {keys[1]}.")
    if keys[1] == "given":
        return Batch(torch.cat([as_matrix(y), x], 1))
    if keys[1] == "target" or (keys[1] == "y" and y.is_floating_point()):
        return Batch(x, as_matrix(y))
    if y.numel() != len(y) or ((labels := y.long()) != y).any() or (labels < 0).any():
        raise UserError("A batch's labels must be class indices from 0, one for each row.")
    return Batch(x, labels.flatten())


def one_side(side: int, batch: Any) -> Batch:
    """The numerator's (0) or the denominator's (1) rows, from both or from rows with labels."""
    first, *rest = parts_of(batch, TWO_SAMPLES)
    if not rest:
        raise UserError(
            "A ratio needs batches of (numerator, denominator), or of (x, label) with 1 for the "
            "numerator and 0 for the denominator, or a dict with a loader for each."
        )
    second = rest[0]
    binary = second.numel() == len(first) and bool(((second == 0) | (second == 1)).all())
    named = isinstance(batch, Mapping) and TWO_SAMPLES[1] not in batch
    alike = first.shape[1:] == second.shape[1:] and first.dtype == second.dtype
    if alike and not named and not (binary and (first != first.long()).any()):
        return as_batch((first, second)[side], TWO_SAMPLES[:1])
    if not binary:
        shapes = " and ".join(f"{tuple(part.shape)} of {part.dtype}" for part in (first, second))
        raise UserError(f"A batch's parts are neither two like samples nor 0-1 labels: {shapes}.")
    return as_batch(first[second.flatten() != side], TWO_SAMPLES[:1])


def _by_name(batch: Mapping[str, Any], keys: Keys) -> list[Any]:
    """The inputs may have any name, if no other entry is left to be them."""
    spellings = [(key, *_SPELLINGS.get(key, ())) for key in keys]
    found = [next((name for name in names if name in batch), None) for names in spellings]
    others = [name for name in batch if name not in found]
    if found[0] is None and len(others) == 1 and others[0] not in _OUTPUTS:
        found[0] = others.pop()
    if found[0] is None or (None in found and others):
        raise UserError(
            f"A batch has the keys {list(batch)}, and this model looks for {list(keys)}. Rename "
            "them, in the dataset or in a collate_fn."
        )
    return [batch[name] for name in found if name is not None]


def as_matrix(values: Tensor) -> Tensor:
    """Rows of any shape, as (N, d) in float64."""
    return values.double().reshape(len(values), values.shape[1:].numel())

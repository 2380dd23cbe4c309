"""The private names of Lightning and torch that we call. `tests/test_private.py` pins each."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution


def data_source(loop: Any) -> Any:
    """Where a Trainer's loop gets its loader: its `instance`, `is_defined()` and `dataloader()`."""
    return loop._data_source


def copy_buffers(averaging: Any) -> None:
    """Have a `WeightAveraging` callback copy the model's buffers, rather than average them."""
    averaging._use_buffers = False


def onednn_product(left: Tensor, right: Tensor) -> Tensor:
    """Return left @ right.T without a gradient, by the operator that `torch.compile` calls."""
    if torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return left @ right.T


def is_traced() -> bool:
    """Whether this is inside `torch.func.vmap` or `torch.export`, where no value can be read."""
    if torch.compiler.is_exporting():
        return True
    transforms = torch._C._functorch.get_interpreter_stack() or []
    return any(each.key() == torch._C._functorch.TransformType.Vmap for each in transforms)


def uncompiled(key: str) -> str:
    """A weight's name as it would be had no part of the model gone through `torch.compile`."""
    return key.replace("_orig_mod.", "")


@contextmanager
def argument_checks_off_only_in(module: str) -> Iterator[None]:
    """Around an import that switches off all distributions' checks: keep that to its own module."""
    names = {"_validate_args", "arg_constraints"} & vars(Distribution).keys()
    before = {name: vars(Distribution)[name] for name in names}
    yield
    for name, value in before.items():
        setattr(Distribution, name, value)
    for kind in vars(sys.modules[module]).values():
        if isinstance(kind, type) and kind.__module__ == module:
            kind._validate_args = False  # type: ignore[attr-defined]


def cli_arguments() -> dict[str, Any]:
    """The plain config of the model that a `LightningCLI` is making just now, if any."""
    mixin = sys.modules.get("lightning.pytorch.core.mixins.hparams_mixin")
    given = getattr(mixin, "_given_hyperparameters", None)
    return (given and given.get()) or {}

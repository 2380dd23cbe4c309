"""The private names of Lightning and torch that we call. `tests/test_private.py` pins each."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from lit_pso.core.errors import UserError


def _attribute(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise UserError(
            f"This Lightning's {type(owner).__name__} has no {name}, which lit_pso needs. Upgrade "
            "lit_pso, or install lightning 2.6."
        )
    return getattr(owner, name)


def data_source(loop: Any) -> Any:
    """Where a Trainer's loop gets its loader: its `instance`, `is_defined()` and `dataloader()`."""
    return _attribute(loop, "_data_source")


def averaged_model(callback: Any) -> Any:
    """The `AveragedModel` of a `WeightAveraging` callback."""
    return _attribute(callback, "_average_model")


def is_spawned(strategy: Any) -> bool:
    """Whether a strategy's processes work on copies of the model."""
    return getattr(strategy, "_start_method", "popen") != "popen"


def ask_for_sigterm_only_if(trainer: Any, due: Callable[[], bool]) -> None:
    """Thin out the broadcast by which Lightning asks, before each step, for a SIGTERM."""
    loop = trainer.fit_loop.epoch_loop
    if ask := getattr(type(loop), "_broadcast_sigterm_tensor", None):
        loop._broadcast_sigterm_tensor = lambda: ask(loop) if due() else None


def record_operators(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
    """Run a function, and return a module of the operators that it called."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function)(*inputs)


def start_a_new_epoch(checkpoint: dict[str, Any]) -> None:
    """Edit a checkpoint's loop counters, so that Lightning neither replays nor skips batches."""
    loop, steps = checkpoint["loops"]["fit_loop"], checkpoint["global_step"]
    for counts in loop["epoch_progress"].values():
        counts.update(dict.fromkeys(counts, counts["started"]))
    for key in ("epoch_loop.batch_progress", "epoch_loop.val_loop.batch_progress"):
        loop[key]["current"] = dict.fromkeys(loop[key]["current"], 0)
        loop[key]["total"] = dict.fromkeys(loop[key]["total"], loop[key]["total"]["ready"])
        loop[key]["is_last_batch"] = False
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = steps
    # Format 1 counted its steps under manual optimisation.
    stepped = loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
    stepped["total"] = dict.fromkeys(stepped["total"], steps)


def onednn_product(left: Tensor, right: Tensor) -> Tensor:
    """Return left @ right.T without a gradient, by the operator that `torch.compile` calls."""
    if torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return left @ right.T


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

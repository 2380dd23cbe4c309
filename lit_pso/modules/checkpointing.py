"""What a model adds to Lightning's checkpoints and state dicts, and takes back from them."""

import dataclasses
import json
from typing import Any

import torch
from torch import Tensor

from lit_pso.core.private import cli_arguments, uncompiled
from lit_pso.core.spec import Spec, describe, live_arguments
from lit_pso.data import Schema
from lit_pso.io.checkpoint import FORMAT, KEY, migrate
from lit_pso.modules.progress import Progress


def spec_of(model: Any) -> Spec:
    """The call that made a model, as plain data."""
    spec: Spec = describe(model)
    configured = cli_arguments()  # A stock LightningCLI turns a class into a nameless function.
    spec["init_args"] |= {
        name: describe(configured[name]) for name in live_arguments(spec) if name in configured
    }
    return spec


def save(model: Any, checkpoint: dict[str, Any], data: Spec | None) -> None:
    """Add all that it takes to make the model again without its data."""
    if "lr" in (arguments := model.spec["init_args"]) and isinstance(model.lr, float):
        arguments["lr"] = float(model.lr)  # The Tuner sets it.
    for key in {"hyper_parameters", "datamodule_hyper_parameters"} & checkpoint.keys():
        checkpoint[key] = describe(checkpoint[key])  # A user's may hold paths and classes.
    checkpoint[KEY] = {
        "format": FORMAT,
        "model": model.spec,
        "data": data,
        "schema": dataclasses.asdict(model.schema),
        "dtype": model.dtype,
        "started": model.started,
        "progress": dict(vars(model.progress)),
    }


def load(model: Any, checkpoint: dict[str, Any]) -> None:
    """Make a checkpoint's layers, and take from it whatever Lightning should not resume."""
    stored = migrate(checkpoint)[KEY]
    model.data_spec, schema = stored["data"], Schema.from_dict(stored["schema"])
    model.started, model.progress = stored["started"], Progress(**stored["progress"])
    if not model.is_built or schema != model.schema:
        model.make_layers(schema)
    if stored["dtype"] == torch.float64:
        model.double()
    if not model.steps:  # A checkpoint has no sums, so a closed-form pass starts again.
        checkpoint.pop("loops", None)
        model.progress.first_step = 0
    then, now = stored["model"].get("init_args", {}), model.spec["init_args"]
    if any(then[name] != now.get(name) for name in model.adjustable & then.keys()):
        checkpoint.update(optimizer_states=[], lr_schedulers=[])  # They hold the old rates.


def weights(model: Any, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's state dict, under the model's names, which compiling may have changed."""
    own = {uncompiled(key): key for key in model.state_dict()}
    return {own.get(uncompiled(key), key): value for key, value in checkpoint["state_dict"].items()}


def as_bytes(plain: Any) -> Tensor:
    """Plain data as a tensor, since much code takes all of a state dict to be tensors."""
    return torch.frombuffer(bytearray(json.dumps(plain).encode()), dtype=torch.uint8)


def from_bytes(tensor: Tensor) -> Any:
    """The inverse of `as_bytes`."""
    return json.loads(tensor.numpy(force=True).tobytes())

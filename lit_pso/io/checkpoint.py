"""The checkpoint format, and opening a checkpoint as a model.

Beside Lightning's own entries, a checkpoint has one under `KEY`, all of it plain data and tensors:
the `format` version, the `model` and `data` specs, the columns' `schema`, the `dtype`, the fit's
`progress`, and the `config` of the command that ran it.
"""

import inspect
import pickle
import pkgutil
import re
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any

import torch

from lit_pso.core import spec
from lit_pso.core.errors import UserError
from lit_pso.io.files import opened

KEY = "lit_pso"
FORMAT = 2

# Arguments that came after a class's first checkpoints, each with the value that it stood at then.
_EARLIER: dict[str, dict[str, Any]] = {
    "lit_pso.modules.GPClassification": {"search": False},
    "lit_pso.modules.GPRegression": {"search": False, "likelihood": "gaussian"},
    "lit_pso.modules.Generator": {"start": None},
    "lit_pso.modules.Density": {"pooling": False},
    "lit_pso.modules.Ratio": {"folds": 1},
    "lit_pso.modules.MutualInformation": {"folds": 1},
}

# What a checkpoint may build without the user's word: a module's classes that have this base.
_TRUSTED = {
    "torch.nn": "Module",
    "torch.optim": "Optimizer",
    "torch.optim.lr_scheduler": "LRScheduler",
    "gpytorch.constraints": "Interval",
    "gpytorch.kernels": "Kernel",
    "gpytorch.likelihoods": "Likelihood",
    "gpytorch.means": "Mean",
    "gpytorch.optim": "NGD",
    "gpytorch.priors": "Prior",
    "lightning.pytorch.callbacks": "Callback",
}
_OURS = "lit_pso", "datamodules"
_OUR_BASES = (
    "torch.nn.Module",
    "torch.optim.Optimizer",
    "lit_pso.core.spec.Recorded",
    "lit_pso.gp.Placement",
    "lightning.pytorch.Callback",
)


def read(path: str | Path | IO[bytes], weights_only: bool = True) -> dict[str, Any]:
    """Read a checkpoint, running none of its content and importing nothing that it names."""
    try:
        with opened(path, "rb") if isinstance(path, str | Path) else nullcontext(path) as file:
            try:
                checkpoint = torch.load(file, map_location="cpu", weights_only=weights_only)
            except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError) as error:
                if found := re.search(r"Unsupported global: GLOBAL (\S+)", str(error)):
                    raise UserError(
                        f"{path} holds a pickled {found[1]}, perhaps in a callback's state. "
                        "If you trust it, use load_from_checkpoint(path, weights_only=False)."
                    ) from error
                raise UserError(
                    f"{path} is truncated or damaged, or is not a checkpoint. Copy it again, or "
                    "try the other file in the run's checkpoints folder."
                ) from error
    except OSError as error:
        raise UserError(
            f"Cannot read the checkpoint {path}: {error.strerror or 'there is none'}."
        ) from error
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        raise UserError(f"{path} is not a checkpoint of a lit_pso model.")
    if (version := checkpoint[KEY]["format"]) > FORMAT:
        raise UserError(
            f"{path} has checkpoint format {version}, and this release reads up to {FORMAT}. "
            "Upgrade lit_pso."
        )
    model = checkpoint[KEY]["model"]
    if isinstance(model, dict) and (earlier := _EARLIER.get(model.get("class_path", ""))):
        model["init_args"] = earlier | model["init_args"]
    return checkpoint


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's entry under `KEY`, in the current format.

    Format 2 split tables by a new rule. It also added buffers, which load as empty if absent.
    """
    if stored["format"] == 1:
        stored = stored | {"format": 2, "schema": stored["schema"] | {"legacy_split": True}}
    return stored


def require_trusted(specs: Any, approved: Callable[[str], bool]) -> None:
    """Refuse specs that name a stranger's class, unless the user has approved its path."""
    for path in spec.class_paths(specs):
        if not approved(path) and not _is_trusted(path):
            raise UserError(
                f"The checkpoint names {path}, which is not part of lit_pso, and importing it "
                "runs its code. If you trust it, pass --trust true (in Python, trust=True)."
            )


def _is_trusted(path: str) -> bool:
    module, ours = path.rpartition(".")[0], path.partition(".")[0] in _OURS
    if not (ours or module in _TRUSTED):
        return False
    try:
        target = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"The checkpoint names {path}, which is not installed.") from error
    # Our modules also expose whatever they imported, so look at where the class is from.
    if not inspect.isclass(target) or (ours and target.__module__.partition(".")[0] not in _OURS):
        return False
    bases = _OUR_BASES if ours else [f"{module}.{_TRUSTED[module]}"]
    return any(issubclass(target, pkgutil.resolve_name(base)) for base in bases)


def load(path: str | Path, *, trust: bool = False, **arguments: Any) -> Any:
    """Open a checkpoint as the model that wrote it, on the CPU and in eval mode.

    Args:
        path: The checkpoint file.
        trust: Import classes of your own that the checkpoint names.
        **arguments: The model's live objects, and any other arguments to replace.
    """
    return rebuilt(read(path), None, trust, arguments)


def rebuilt(
    checkpoint: dict[str, Any], kind: type | None, trust: bool, arguments: dict[str, Any]
) -> Any:
    """The model of a checkpoint that has been read, as the given class or else the one it names."""
    stored = checkpoint[KEY]["model"]
    if kind is None and "class_path" not in stored:
        raise UserError("The model's class has no import path. Call its load_from_checkpoint.")
    needed = {name: v for name, v in stored.get("init_args", {}).items() if name not in arguments}
    own = spec.import_path(kind) if kind else stored["class_path"]
    approved = {own} if kind else set()
    named = {"class_path": own, "init_args": needed} if own else needed
    require_trusted(named, lambda path: trust or path in approved)
    with torch.random.fork_rng([]):
        model = spec.build(stored, kind, **arguments)
        model.restore(checkpoint)
    return model.eval()

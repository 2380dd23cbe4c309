"""The checkpoint format, and opening a checkpoint as a model.

Beside Lightning's own entries, a checkpoint has one under `KEY`, all of it plain data and tensors:
the `format` version, the `model` and `data` specs, the columns' `schema`, the `dtype`, the fit's
`progress`, and the `config` of the command that ran it.
"""

import inspect
import pickle
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lit_pso import spec
from lit_pso.errors import UserError
from lit_pso.files import opened

KEY = "lit_pso"
FORMAT = 2

# What a checkpoint may build without the user's word.
_TRUSTED = (
    "lit_pso.",
    "datamodules.",
    "torch.nn.",
    "torch.optim.",
    "gpytorch.constraints.",
    "gpytorch.kernels.",
    "gpytorch.likelihoods.",
    "gpytorch.means.",
    "gpytorch.optim.",
    "gpytorch.priors.",
    "lightning.pytorch.callbacks.",
)


def read(path: str | Path) -> dict[str, Any]:
    """Read a checkpoint, running none of its content and importing nothing that it names."""
    try:
        with opened(path, "rb") as file:
            try:
                checkpoint = torch.load(file, map_location="cpu", weights_only=True)
            except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError) as error:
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
    if not path.startswith(_TRUSTED):
        return False
    try:
        target = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"The checkpoint names {path}, which is not installed.") from error
    # A trusted module also exposes whatever it imported, so look at where the class is from.
    return inspect.isclass(target) and target.__module__.startswith(_TRUSTED)


def load(path: str | Path, *, trust: bool = False) -> Any:
    """Open a checkpoint as the model that wrote it, on the CPU and in eval mode.

    Args:
        path: The checkpoint file.
        trust: Import classes of your own that the checkpoint names.
    """
    checkpoint = read(path)
    require_trusted(checkpoint[KEY]["model"], lambda _: trust)
    with torch.random.fork_rng([]):
        model = spec.build(checkpoint[KEY]["model"])
        model.restore(checkpoint)
    return model.eval()

"""Learn functions from samples, and watch the model kernel meanwhile.

Names load on first use, so importing the maths does not import Lightning.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_pso import (
        callbacks,
        data,
        gp,
        metrics,
        modules,
        nets,
        ntk,
        plots,
        priors,
        pso,
        score,
        sklearn,
        training,
    )
    from lit_pso.core.errors import UserError
    from lit_pso.io.checkpoint import load

__all__ = [
    "UserError",
    "callbacks",
    "data",
    "gp",
    "load",
    "metrics",
    "modules",
    "nets",
    "ntk",
    "plots",
    "priors",
    "pso",
    "score",
    "sklearn",
    "training",
]

_HOMES = {"load": "io.checkpoint", "UserError": "core.errors"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"lit_pso.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"lit_pso.{name}")
    raise AttributeError(f"module 'lit_pso' has no attribute {name!r}")

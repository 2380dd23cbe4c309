"""Import paths that were released, and lead to modules that now live elsewhere."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_CORE = "errors", "phase", "precision", "seeding", "spec", "spectral", "tensors"
_LOOP = "base", "phased", "progress", "sums", "trainer_checks"
MOVED = {
    **{name: f"core.{name}" for name in _CORE},
    **{f"modules.{name}": f"loop.{name}" for name in _LOOP},
    **{f"data.tables{end}": f"io.tables{end}" for end in ("", ".layout", ".reading", ".writing")},
    **{f"data.tables.{name}": f"data.{name}" for name in ("columns", "encoding")},
    "checkpoint": "io.checkpoint",
    "data.batches": "data.sampling",
    "data.images": "io.images",
    "files": "io.files",
    "launch": "loop.launch",
    "team": "core.collectives",
}


class Redirect:
    """An import hook that answers an old path with the very module at the new one."""

    def find_spec(self: Any, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, inner = name.partition(".")
        return ModuleSpec(name, self) if package == "lit_pso" and inner in MOVED else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        new = MOVED[module.__name__.removeprefix("lit_pso.")]
        sys.modules[module.__name__] = import_module(f"lit_pso.{new}")

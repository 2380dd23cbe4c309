"""Write `api.md` from the public names' signatures and docstrings. `make api` runs this."""

import importlib
import inspect
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import lit_pso

PAGE = Path(__file__).resolve().with_name("api.md")
_SINGLE_FILES = "lit_pso.botorch", "lit_pso.priors", "lit_pso.training"
_HEAD = """# API reference

Every public name, with its arguments. Each links to its source, whose docstring explains the
arguments, as `help()` does. `make api` writes this page, and a test keeps it up to date.
"""


def public_modules() -> list[ModuleType]:
    """The modules whose `__all__` is the public interface."""
    packages = [m.name for m in pkgutil.walk_packages(lit_pso.__path__, "lit_pso.") if m.ispkg]
    names = ["lit_pso", *sorted([*packages, *_SINGLE_FILES]), "datamodules"]
    return [module for module in map(importlib.import_module, names) if vars(module).get("__all__")]


def page() -> str:
    """The whole reference."""
    lines = [_HEAD]
    for module in public_modules():
        lines += [f"## `{module.__name__}`\n", f"{_summary(module)}\n"]
        for name in module.__all__:
            lines += _entry(name, getattr(module, name))
        lines.append("")
    return "\n".join(lines)


def _entry(name: str, value: Any) -> Iterator[str]:
    if inspect.ismodule(value):
        return
    if not (inspect.isclass(value) or inspect.isfunction(value)):
        yield f"- `{name}` = `{value!r}`"
        return
    source = value.__module__.replace(".", "/")
    yield f"- [`{name}`](../{source}.py)`{_arguments(value)}`: {_summary(value)}"
    for member, method in vars(value).items() if inspect.isclass(value) else ():
        own = inspect.isfunction(method) and method.__module__ == value.__module__
        if own and method.__doc__ and not member.startswith("_"):
            yield f"  - `.{member}{_arguments(method)}`: {_summary(method)}"


def _summary(value: Any) -> str:
    return " ".join(inspect.cleandoc(value.__doc__).partition("\n\n")[0].split())


def _arguments(value: Any) -> str:
    if inspect.isclass(value) and issubclass(value, Exception):
        return "(message)"
    parameters = inspect.signature(value).parameters.values()
    return f"({', '.join(_parameter(p) for p in parameters if p.name != 'self')})"


def _parameter(parameter: inspect.Parameter) -> str:
    bare = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
    return bare if parameter.default is parameter.empty else f"{bare}={_shown(parameter.default)}"


def _shown(default: Any) -> str:
    if isinstance(default, Path):
        return repr(str(default))
    if default is None or isinstance(default, int | float | str | tuple):
        return repr(default)
    kind = type(default).__name__
    return getattr(default, "__name__", "..." if kind.startswith("_") else f"{kind}(...)")


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")

"""Constructor calls as plain data, so that a checkpoint can rebuild its model without pickles.

A spec is the mapping that configs use: `{"class_path": "pkg.Class", "init_args": {...}}`. Where a
parameter is annotated as a `Callable`, a spec stands for a factory, which the receiver calls once
it knows the data's shape. Anywhere else it stands for an instance. A function is its import path.
A live object, which has none, leaves only a mark, and must be given again.
"""

import copy
import dataclasses
import functools
import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import numpy as np
from torch import nn

from lit_pso.core.errors import UserError

Spec = dict[str, Any]

_LIVE = "live_object"


class Recorded:
    """A mixin that keeps the arguments an object was made with, defaults included."""

    arguments: dict[str, Any]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if (init := cls.__dict__.get("__init__")) is None:
            return

        @functools.wraps(init)
        def record_then_init(self: Recorded, *args: Any, **kwargs: Any) -> None:
            if "arguments" not in vars(self):  # The outermost constructor runs first.
                bound = inspect.signature(functools.partial(init, self)).bind(*args, **kwargs)
                bound.apply_defaults()
                named = zip(bound.signature.parameters, bound.args, strict=False)
                vars(self)["arguments"] = dict(named) | bound.kwargs
            init(self, *args, **kwargs)

        cls.__init__ = record_then_init  # type: ignore[assignment,method-assign]


def describe(value: Any) -> Any:
    """Turn an argument into plain data: numbers, text, lists, mappings and specs.

    Example:
        >>> from fractions import Fraction
        >>> describe(functools.partial(Fraction, denominator=3))
        {'class_path': 'fractions.Fraction', 'init_args': {'denominator': 3}}
    """
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple | range):
        return [describe(item) for item in value]
    if isinstance(value, Mapping):
        return {key: describe(item) for key, item in value.items()}
    if isinstance(value, Recorded):
        return _spec(type(value), _own_defaults(type(value)) | getattr(value, "arguments", {}))
    if isinstance(value, functools.partial) and not value.args:
        instances = getattr(value, "instance_specs", {})
        return _spec(value.func, _own_defaults(value.func) | value.keywords | instances)
    if inspect.isfunction(value):
        return (spec := _spec(value, {})).get("class_path", spec)
    if inspect.isclass(value):
        return _spec(value, _own_defaults(value))
    if dataclasses.is_dataclass(value):
        return _spec(type(value), vars(value))
    if type(value).__module__.startswith(("gpytorch.priors.", "gpytorch.constraints.")):
        return _spec(type(value), _numbers_of(value))
    return {_LIVE: type(value).__name__}


def live_arguments(spec: Spec) -> list[str]:
    """The arguments that hold a live object, at any depth."""

    def is_live(data: Any) -> bool:
        inner = data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()
        return (isinstance(data, dict) and _LIVE in data) or any(map(is_live, inner))

    return [name for name, value in spec.get("init_args", {}).items() if is_live(value)]


def require_arguments(spec: Spec, given: Container[str] = ()) -> None:
    """Refuse a spec whose live objects are not given again."""
    if missing := [name for name in live_arguments(spec) if name not in given]:
        again = ", ".join(f"{name}=..." for name in missing)
        raise UserError(
            f"The checkpoint holds the weights of {' and '.join(missing)}, but not the object. "
            f"Give it again, in Python: lit_pso.load(path, {again})."
        )


def build(spec: Spec, kind: type | None = None, /, **given: Any) -> Any:
    """Make the instance that a spec describes, with any class and arguments in place of its own."""
    require_arguments(spec, given)
    stored = {name: v for name, v in spec.get("init_args", {}).items() if name not in given}
    return _factory(spec | {"init_args": stored}, kind)(**given)


def is_default(factory: Any, usual: type) -> bool:
    """Whether an argument is that class with its own defaults, however a config has wrapped it."""
    return bool(describe(factory) == describe(usual))


def as_factory(argument: Any) -> Any:
    """A factory as it is. A live module gives itself once, and then copies of how it came."""
    if not isinstance(argument, nn.Module):
        return argument
    return _LiveFactory([argument], copy.deepcopy(argument))


@dataclasses.dataclass
class _LiveFactory:
    unused: list[nn.Module]
    spare: nn.Module

    def __call__(self, *args: Any, **kwargs: Any) -> nn.Module:
        return self.unused.pop() if self.unused else copy.deepcopy(self.spare)


def class_paths(data: Any) -> Iterator[str]:
    """Everything that building the specs in `data` would import. Vet each before the next."""
    if isinstance(data, Mapping):
        if "class_path" in data:
            yield (path := str(data["class_path"]))
            given = data.get("init_args", {}) | data.get("dict_kwargs", {})
            if texts := {name: item for name, item in given.items() if isinstance(item, str)}:
                target = pkgutil.resolve_name(path)
                yield from (text for name, text in texts.items() if _takes_path(target, name))
        data = list(data.values())
    if isinstance(data, list | tuple):
        for item in data:
            yield from class_paths(item)


def _spec(target: Any, arguments: Mapping[str, Any]) -> Spec:
    path, name = import_path(target), getattr(target, "__name__", type(target).__name__)
    return ({"class_path": path} if path else {_LIVE: name}) | {"init_args": describe(arguments)}


def _numbers_of(value: Any) -> dict[str, Any]:
    """The arguments of one of GPyTorch's priors or constraints, which keep them as attributes."""
    numbers = {}
    for name, parameter in inspect.signature(type(value)).parameters.items():
        if "transform" in name:
            if repr(getattr(value, f"_{name}")) != repr(parameter.default):
                raise UserError(f"A checkpoint cannot hold a {type(value).__name__}'s own {name}.")
        elif name != "validate_args":
            places = name, {"a": "low", "b": "high"}.get(name, f"_{name}")
            held = next(getattr(value, place) for place in places if hasattr(value, place))
            numbers[name] = held.squeeze().tolist() if hasattr(held, "tolist") else held
    return numbers


def import_path(target: Any) -> str | None:
    """The shortest one, which outlives a move of the class. A lambda or a local class has none."""
    if "<" in getattr(target, "__qualname__", "<"):
        return None
    parts = target.__module__.split(".")
    packages = (".".join(parts[: i + 1]) for i in range(len(parts)))
    name = target.__qualname__
    found = (p for p in packages if getattr(sys.modules.get(p), name, None) is target)
    return f"{next(found, target.__module__)}.{name}"


def _own_defaults(target: Callable[..., Any]) -> dict[str, Any]:
    """Our own defaults are stored, so that a later change of one leaves old checkpoints whole."""
    if not getattr(target, "__module__", "").startswith("lit_pso."):
        return {}
    defaults: dict[str, Any] = {}
    constructors = [owner for owner in getattr(target, "__mro__", ()) if "__init__" in vars(owner)]
    for owner in [target, *constructors]:
        parameters = inspect.signature(owner).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty} | defaults
        passes_on = any(p.kind is p.VAR_KEYWORD for p in parameters)
        if not (passes_on and owner.__module__.startswith("lit_pso.modules.")):
            break
    return defaults


def _factory(spec: Spec, kind: type | None = None) -> functools.partial[Any]:
    target = kind or pkgutil.resolve_name(spec["class_path"])
    given = spec.get("init_args", {}) | spec.get("dict_kwargs", {})
    arguments = {
        name: pkgutil.resolve_name(item)
        if isinstance(item, str) and _takes_factory(target, name)
        else _revive(item, _takes_factory(target, name))
        for name, item in given.items()
    }
    factory = functools.partial(target, **arguments)
    # A live instance, such as a kernel's prior, could not be described again.
    vars(factory)["instance_specs"] = {
        k: v for k, v in given.items() if not _takes_factory(target, k)
    }
    return factory


def _annotation(target: Any, name: str) -> str:
    """A parameter's annotation; a base class's counts, as `**kwargs` may reach it."""
    callables = (
        [vars(b).get("__init__") for b in target.__mro__] if inspect.isclass(target) else [target]
    )
    annotations = (getattr(function, "__annotations__", {}) for function in callables)
    return next((str(found[name]) for found in annotations if name in found), "")


def _takes_factory(target: Any, name: str) -> bool:
    return "Callable" in _annotation(target, name)


def _takes_path(target: Any, name: str) -> bool:
    """Whether text for this parameter names something to import, rather than being a value."""
    annotation = _annotation(target, name)
    plain = re.search(r"\b(str|Path|Literal|int|float|bool)\b", annotation)
    return "Callable" in annotation or bool(annotation and not plain)


def _revive(data: Any, as_factory: bool) -> Any:
    if isinstance(data, list):
        return [_revive(item, as_factory) for item in data]
    if isinstance(data, dict) and "class_path" in data:
        return _factory(data) if as_factory else build(data)
    return data

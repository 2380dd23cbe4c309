"""Importing zuko without its side effect.

Its import switches off the argument checks of all torch distributions in the process. Here they are
put back, and stay off for zuko's own distributions alone, which do not declare their constraints.
"""

from torch.distributions import Distribution

_before = {name: vars(Distribution)[name] for name in ("_validate_args", "arg_constraints")}

import zuko  # noqa: E402

for _name, _value in _before.items():
    setattr(Distribution, _name, _value)
for _class in vars(zuko.distributions).values():
    if isinstance(_class, type) and _class.__module__ == zuko.distributions.__name__:
        _class._validate_args = False  # type: ignore[attr-defined]

__all__ = ["zuko"]

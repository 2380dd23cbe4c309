"""Importing zuko without its side effect.

Its import switches off the argument checks of all torch distributions in the process. Here they are
put back, and stay off for zuko's own distributions alone, which do not declare their constraints.
"""

from lit_pso.core.private import argument_checks_off_only_in

with argument_checks_off_only_in("zuko.distributions"):
    import zuko

__all__ = ["zuko"]

"""The squeeze now lives in `lit_pso.core`."""

from lit_pso.core.squeezing import Squeeze

__all__ = ["Squeeze"]

"""LightningModules. Each wires maths, metrics and optimisers together."""

from lit_pso.modules.density import Density
from lit_pso.modules.optimizer import AdamW
from lit_pso.modules.phased import PhasedModule
from lit_pso.phase import Phase

__all__ = ["AdamW", "Density", "Phase", "PhasedModule"]

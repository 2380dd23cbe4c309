"""Probabilistic Surface Optimization: instances, the force gradient, and down densities."""

from lit_pso.pso.blend import Blend
from lit_pso.pso.density import TiltedDensity
from lit_pso.pso.down import Box, DownDensity, Gaussian
from lit_pso.pso.flow import Flow
from lit_pso.pso.forces import force_loss
from lit_pso.pso.instances import LDE, Instance, LogDensityInstance
from lit_pso.pso.mixture import GaussianMixture

__all__ = [
    "LDE",
    "Blend",
    "Box",
    "DownDensity",
    "Flow",
    "Gaussian",
    "GaussianMixture",
    "Instance",
    "LogDensityInstance",
    "TiltedDensity",
    "force_loss",
]

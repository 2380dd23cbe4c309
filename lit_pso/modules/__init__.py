"""LightningModules. Each wires maths, metrics and optimisers together."""

from lit_pso.modules.anomaly import Anomaly
from lit_pso.modules.backbone import BackboneGPClassification, BackboneGPRegression
from lit_pso.modules.base import BaseModule
from lit_pso.modules.conditional_density import ConditionalDensity
from lit_pso.modules.conv_gp import ConvGP
from lit_pso.modules.deep_conv_gp import DeepConvGP
from lit_pso.modules.deep_kernel_gp import DeepKernelGP
from lit_pso.modules.density import Density
from lit_pso.modules.functional_bnn import FunctionalBNN
from lit_pso.modules.generator import Generator
from lit_pso.modules.gp_classification import GPClassification
from lit_pso.modules.gp_regression import GPRegression
from lit_pso.modules.infomax import MIGE, CriticInfoMax
from lit_pso.modules.mutual_information import MutualInformation
from lit_pso.modules.optimizer import AdamW, AdversarialAdam
from lit_pso.modules.plain_pso import PSO
from lit_pso.modules.ratio import Ratio
from lit_pso.modules.regression import Regression
from lit_pso.modules.score import KernelScore, SlicedScoreMatching

__all__ = [
    "MIGE",
    "PSO",
    "AdamW",
    "AdversarialAdam",
    "Anomaly",
    "BackboneGPClassification",
    "BackboneGPRegression",
    "BaseModule",
    "ConditionalDensity",
    "ConvGP",
    "CriticInfoMax",
    "DeepConvGP",
    "DeepKernelGP",
    "Density",
    "FunctionalBNN",
    "GPClassification",
    "GPRegression",
    "Generator",
    "KernelScore",
    "MutualInformation",
    "Ratio",
    "Regression",
    "SlicedScoreMatching",
]

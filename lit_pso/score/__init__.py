"""The score grad log q from samples of q alone, and the gradients of entropies that follow."""

from lit_pso.score.estimator import ScoreEstimator
from lit_pso.score.iterative import NuMethod, Tikhonov
from lit_pso.score.kernels import IMQ, RBF, Kernel
from lit_pso.score.matching import score_matching_loss
from lit_pso.score.ssge import SSGE
from lit_pso.score.stein import Stein
from lit_pso.score.surrogates import (
    cross_entropy_surrogate,
    entropy_surrogate,
    kl_surrogate,
    mutual_information_surrogate,
)

__all__ = [
    "IMQ",
    "RBF",
    "SSGE",
    "Kernel",
    "NuMethod",
    "ScoreEstimator",
    "Stein",
    "Tikhonov",
    "cross_entropy_surrogate",
    "entropy_surrogate",
    "kl_surrogate",
    "mutual_information_surrogate",
    "score_matching_loss",
]

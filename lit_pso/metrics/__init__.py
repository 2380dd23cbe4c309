"""torchmetrics classes."""

from lit_pso.metrics.calibration import RankGap
from lit_pso.metrics.density import LSQR, EffectiveSampleSize, LogLikelihood, LogNormaliser
from lit_pso.metrics.divergences import Divergence
from lit_pso.metrics.mean import RowMean
from lit_pso.metrics.mmd import MMD
from lit_pso.metrics.predictive import RMSE, CalibrationError, IntervalCoverage

__all__ = [
    "LSQR",
    "MMD",
    "RMSE",
    "CalibrationError",
    "Divergence",
    "EffectiveSampleSize",
    "IntervalCoverage",
    "LogLikelihood",
    "LogNormaliser",
    "RankGap",
    "RowMean",
]

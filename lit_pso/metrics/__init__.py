"""torchmetrics classes."""

from lit_pso.metrics.density import LSQR, EffectiveSampleSize, LogLikelihood, LogNormaliser
from lit_pso.metrics.mean import RowMean
from lit_pso.metrics.predictive import RMSE, CalibrationError, IntervalCoverage

__all__ = [
    "LSQR",
    "RMSE",
    "CalibrationError",
    "EffectiveSampleSize",
    "IntervalCoverage",
    "LogLikelihood",
    "LogNormaliser",
    "RowMean",
]

"""torchmetrics classes."""

from lit_pso.metrics.density import LSQR, EffectiveSampleSize, LogLikelihood, LogNormaliser
from lit_pso.metrics.mean import RowMean

__all__ = ["LSQR", "EffectiveSampleSize", "LogLikelihood", "LogNormaliser", "RowMean"]

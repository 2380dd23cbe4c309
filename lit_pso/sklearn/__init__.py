"""scikit-learn estimators over the same modules that the command line fits."""

from lit_pso.sklearn.gp import GPClassifier, GPRegressor
from lit_pso.sklearn.pso import DensityEstimator, RatioEstimator

__all__ = ["DensityEstimator", "GPClassifier", "GPRegressor", "RatioEstimator"]

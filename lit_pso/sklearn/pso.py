"""Densities and ratios as scikit-learn estimators."""

from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import DensityMixin
from sklearn.utils.validation import validate_data

from lit_pso.core.errors import UserError
from lit_pso.data import TensorData, TwoTensors
from lit_pso.modules import Density, Ratio
from lit_pso.sklearn.base import FEWEST_ROWS, Estimator, RandomState


class DensityEstimator(DensityMixin, Estimator):
    """`lit_pso.modules.Density`, with the methods of scikit-learn's `KernelDensity`.

    Args:
        steps: The surface's gradient steps at most.
        smoothing: The noise on up and down samples.
        blur: The noise on the rows whose density is learnt. It helps to rank outliers.
        dequantise: Add noise to rounded, constant and collinear columns.
    """

    def __init__(
        self,
        steps: int = 1500,
        smoothing: float = 0.16,
        blur: float = 0.0,
        dequantise: bool = True,
        val_fraction: float = 0.1,
        model_options: dict[str, Any] | None = None,
        trainer_options: dict[str, Any] | None = None,
        random_state: RandomState = 0,
    ) -> None:
        self.steps, self.smoothing, self.blur, self.dequantise = steps, smoothing, blur, dequantise
        self.val_fraction, self.random_state = val_fraction, random_state
        self.model_options, self.trainer_options = model_options, trainer_options

    def fit(self, X: ArrayLike, y: None = None, sample_weight: ArrayLike | None = None) -> Self:
        """Learn the density of the rows."""
        X = validate_data(self, X, dtype=np.float64, ensure_min_samples=FEWEST_ROWS)
        data = partial(TensorData, X, dequantise=self.dequantise, weight=sample_weight)
        self._fit(Density, data, steps=self.steps, smoothing=self.smoothing, blur=self.blur)
        return self

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """The log-density of each row."""
        return self._apply(lambda x: self.model_.log_prob(x), X)

    def score(self, X: ArrayLike, y: None = None) -> float:
        """The mean log-density of the rows."""
        return float(self.score_samples(X).mean())

    def sample(self, n_samples: int = 1, random_state: RandomState = None) -> np.ndarray:
        """Draw (n_samples, features) rows."""
        return self._sample(lambda: self.model_.sample(n_samples), random_state)


class RatioEstimator(Estimator):
    """`lit_pso.modules.Ratio`. It takes both samples as one `X`, so that searches can split them.

    Args:
        steps: The surface's gradient steps at most.
        bridges: The steps from one sample to the other. By default 1, or 4 if they barely overlap.
        clip: The largest weight.
    """

    def __init__(
        self,
        steps: int = 3000,
        bridges: int | None = None,
        clip: float | None = None,
        val_fraction: float = 0.1,
        model_options: dict[str, Any] | None = None,
        trainer_options: dict[str, Any] | None = None,
        random_state: RandomState = 0,
    ) -> None:
        self.steps, self.bridges, self.clip = steps, bridges, clip
        self.val_fraction, self.random_state = val_fraction, random_state
        self.model_options, self.trainer_options = model_options, trainer_options

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Learn the ratio of the rows where `y` is 1 to those where it is 0.

        Weights count within each sample, so those of one need not have the scale of the other's.
        """
        up = _is_numerator(y)
        X, _ = validate_data(self, X, up, dtype=np.float64, ensure_min_samples=FEWEST_ROWS)
        weights = zip(
            ("numerator_weight", "denominator_weight"), _parted(sample_weight, up), strict=True
        )
        data = partial(TwoTensors, *_parted(X, up), **dict(weights))
        self._fit(Ratio, data, steps=self.steps, bridges=self.bridges, clip=self.clip)
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The log-ratio of each row."""
        return self._apply(lambda x: self.model_.log_ratio(x), X)

    def weights(self, X: ArrayLike) -> np.ndarray:
        """Each row's importance weight. They average one over the denominator of the fit."""
        return self._apply(lambda x: self.model_.weights(x), X)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Minus the logistic loss of the log-ratios, each sample counting the same."""
        up, log_ratio = _is_numerator(y), self.predict(X)
        losses = np.logaddexp(0, np.where(up, -log_ratio, log_ratio))
        sides = zip(_parted(losses, up), _parted(sample_weight, up), strict=True)
        return -sum(float(np.average(loss, weights=weight)) for loss, weight in sides)


def _parted(values: ArrayLike | None, up: np.ndarray) -> tuple[Any, Any]:
    """The numerator's rows and the denominator's."""
    if values is None:
        return None, None
    if (array := np.asarray(values)).shape[:1] != up.shape:
        raise UserError(f"Expected a value for each of {len(up)} rows, not {array.shape}.")
    return array[up], array[~up]


def _is_numerator(y: ArrayLike) -> np.ndarray:
    labels = np.asarray(y)
    if labels.ndim != 1 or set(labels.tolist()) != {0, 1}:
        raise UserError(
            "Stack both samples in X, with y 1 for the numerator's rows and 0 for the "
            "denominator's. Both must occur, so shuffle or stratify any cross-validation."
        )
    return np.asarray(labels == 1)

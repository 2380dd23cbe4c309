"""SOLVE-GP as scikit-learn estimators."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from lit_pso.core.errors import UserError
from lit_pso.data import TensorData
from lit_pso.modules import GPClassification, GPRegression
from lit_pso.sklearn.base import FEWEST_ROWS, Estimator, RandomState


class GPRegressor(MultiOutputMixin, RegressorMixin, Estimator):
    """`lit_pso.modules.GPRegression`, for one target or several.

    Args:
        inducing: The inducing points in each block.
        steps: Gradient steps on the ELBO, after the closed form.
    """

    def __init__(
        self,
        inducing: Sequence[int] = (2048, 2048),
        steps: int = 0,
        val_fraction: float = 0.1,
        model_options: dict[str, Any] | None = None,
        trainer_options: dict[str, Any] | None = None,
        random_state: RandomState = 0,
    ) -> None:
        self.inducing, self.steps = inducing, steps
        self.val_fraction, self.random_state = val_fraction, random_state
        self.model_options, self.trainer_options = model_options, trainer_options

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Learn the targets from the rows. A weight is a row's relative precision."""
        checks = {"multi_output": True, "y_numeric": True, "ensure_min_samples": FEWEST_ROWS}
        X, y = validate_data(self, X, y, dtype=np.float64, **checks)
        self._target_shape = np.shape(y)[1:]
        data = partial(TensorData, X, np.asarray(y, np.float64), weight=sample_weight)
        self._fit(GPRegression, data, inducing=self.inducing, steps=self.steps)
        return self

    def predict(
        self, X: ArrayLike, return_std: bool = False
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """The predictive means and, if asked for, the standard deviations, noise included."""

        def moments(x: torch.Tensor) -> torch.Tensor:
            predicted = self.model_(x)
            return torch.stack([predicted.mean, predicted.stddev], 1)

        both = self._apply(moments, X)
        mean, std = (both[:, i].reshape(len(both), *self._target_shape) for i in (0, 1))
        return (mean, std) if return_std else mean


class GPClassifier(ClassifierMixin, Estimator):
    """`lit_pso.modules.GPClassification`.

    Args:
        inducing: The inducing points in each block.
        steps: Gradient steps on the ELBO, after the closed form.

    Attributes:
        classes_: The labels, in the order of their probabilities.
    """

    def __init__(
        self,
        inducing: Sequence[int] = (256, 256),
        steps: int = 400,
        val_fraction: float = 0.1,
        model_options: dict[str, Any] | None = None,
        trainer_options: dict[str, Any] | None = None,
        random_state: RandomState = 0,
    ) -> None:
        self.inducing, self.steps = inducing, steps
        self.val_fraction, self.random_state = val_fraction, random_state
        self.model_options, self.trainer_options = model_options, trainer_options

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Learn the labels from the rows."""
        X, y = validate_data(self, X, y, dtype=np.float64, ensure_min_samples=FEWEST_ROWS)
        check_classification_targets(y)
        self.classes_, indices = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise UserError("y has only one class, and a classifier needs two or more.")
        data = partial(TensorData, X, indices, weight=sample_weight)
        self._fit(GPClassification, data, inducing=self.inducing, steps=self.steps)
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """The (N, classes) calibrated probabilities."""
        return self._apply(lambda x: self.model_(x).probs, X)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The most probable labels."""
        best = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[best])

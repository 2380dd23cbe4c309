"""What the estimators share: running a fit, and evaluating its model in batches."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from lit_pso.core.seeding import seeded
from lit_pso.data import InMemoryDataModule
from lit_pso.modules import BaseModule
from lit_pso.training import fit, quiet_lightning

RandomState = int | np.random.RandomState | None

FEWEST_ROWS = 10
_BATCH = 4096


class Estimator(BaseEstimator):
    """Every estimator takes these arguments, beside those of its module that it names.

    Args:
        val_fraction: The share of the rows held out to stop the fit and calibrate it.
        model_options: Further arguments of the module.
        trainer_options: Arguments of `lit_pso.training.make_trainer`. A `folder` among them gets
            TensorBoard events and checkpoints; without one, nothing is written.
        random_state: Fixes the split and the fit.

    Attributes:
        model_: The fitted LightningModule, on the CPU.
    """

    val_fraction: float
    model_options: dict[str, Any] | None
    trainer_options: dict[str, Any] | None
    random_state: RandomState
    model_: Any

    def _fit(
        self,
        module: Callable[..., BaseModule],
        data: Callable[..., InMemoryDataModule],
        **arguments: Any,
    ) -> None:
        seed = _seed(self.random_state)
        options: dict[str, Any] = {"enable_progress_bar": False} | (self.trainer_options or {})
        folder = options.pop("folder", None)
        with quiet_lightning(), seeded(torch.device("cpu"), seed), torch.enable_grad():
            model = module(**(arguments | (self.model_options or {})))
            rows = data(val_fraction=self.val_fraction, test_fraction=0.0, seed=seed)
            fit(model, rows, folder, **options)
        model.trainer = None  # It holds the training rows.
        self.model_ = model.cpu().eval().requires_grad_(False)

    def _apply(self, function: Callable[[Tensor], Tensor], X: ArrayLike) -> np.ndarray:
        """The values of a function of the fitted model, for rows like those of the fit."""
        check_is_fitted(self, "model_")
        x = torch.tensor(validate_data(self, X, reset=False, dtype=np.float64, order="C"))
        with torch.no_grad():
            return torch.cat([function(rows) for rows in x.split(_BATCH)]).double().numpy()

    def _sample(self, draw: Callable[[], Tensor], random_state: RandomState) -> np.ndarray:
        check_is_fitted(self, "model_")
        with torch.no_grad(), seeded(torch.device("cpu"), _seed(random_state)):
            return draw().numpy()


def _seed(random_state: RandomState) -> int:
    return int(check_random_state(random_state).randint(2**31 - 1))

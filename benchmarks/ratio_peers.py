"""What a practitioner would use for a log-ratio, each tuned on a fifth of the rows that it gets."""

import itertools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold, train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

Estimate = Callable[[np.ndarray], np.ndarray]


def boosted(up: np.ndarray, down: np.ndarray) -> Estimate:
    """Gradient-boosted trees, stopped early, of the best of six sizes and rates."""
    grid = itertools.product((4, 12, 31), (0.05, 0.15))
    models = (
        HistGradientBoostingClassifier(
            max_leaf_nodes=leaves,
            learning_rate=rate,
            max_iter=600,
            early_stopping=True,
            random_state=0,
        )
        for leaves, rate in grid
    )
    return _calibrated(models, up, down)


def mlp(up: np.ndarray, down: np.ndarray) -> Estimate:
    """A network of two layers of 64, stopped early, with the best of three penalties."""
    options = {"learning_rate_init": 0.005, "early_stopping": True, "random_state": 0}
    return _calibrated(
        (MLPClassifier((64, 64), alpha=a, **options) for a in (1e-3, 0.03, 0.3)), up, down
    )


def ulsif(up: np.ndarray, down: np.ndarray) -> Estimate:
    """The package densratio, which cross-validates its own settings, on standardised columns."""
    from densratio import densratio

    scale = StandardScaler().fit(np.concatenate([up, down])).transform
    np.random.seed(0)  # noqa: NPY002  # Its kernel centres come from there.
    grid = {"sigma_range": [0.5, 1, 1.5, 2, 3], "lambda_range": [1e-3, 0.03]}
    fit = densratio(scale(up), scale(down), method="uLSIF", verbose=False, **grid)
    return lambda x: np.log(np.maximum(fit.compute_density_ratio(scale(x)), 1e-3))


PEERS = {"boosted": boosted, "MLP": mlp, "densratio": ulsif}


def _calibrated(models: Iterable[Any], up: np.ndarray, down: np.ndarray) -> Estimate:
    """The mean log-odds of five fits of the best model, under Platt's scaling on rows left out."""
    x, y = np.concatenate([up, down]), np.arange(len(up) + len(down)) < len(up)
    x = (scaler := StandardScaler().fit(x)).transform(x)
    train, val, train_y, val_y = train_test_split(x, y, test_size=0.2, stratify=y, random_state=0)
    fits, held_out = [], np.zeros(len(x))
    with warnings.catch_warnings(action="ignore"):
        best = min(models, key=lambda m: log_loss(val_y, m.fit(train, train_y).predict_proba(val)))
        for kept, left in StratifiedKFold(5, shuffle=True, random_state=0).split(x, y):
            fits.append(clone(best).fit(x[kept], y[kept]))
            held_out[left] = _log_odds(fits[-1], x[left])
    platt = LogisticRegression(C=100).fit(held_out[:, None], y)

    def estimate(points: np.ndarray) -> np.ndarray:
        mean = np.mean([_log_odds(fit, scaler.transform(points)) for fit in fits], 0)
        return np.asarray(platt.decision_function(mean[:, None]) - np.log(len(up) / len(down)))

    return estimate


def _log_odds(model: Any, x: np.ndarray) -> np.ndarray:
    logs = np.log(model.predict_proba(x).clip(1e-12))
    return np.asarray(logs[:, 1] - logs[:, 0])

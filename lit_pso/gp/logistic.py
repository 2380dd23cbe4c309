"""Logistic regression, the linear part of a classifier with many inputs."""

import math
import warnings

import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from lit_pso.gp.exact import Rows

_RIDGES = 3000.0, 1000.0, 300.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.1


def linear_logits(weights: Tensor, x: Tensor) -> Tensor:
    """The (N, classes) logits, for (D + 1, classes) weights with the biases last."""
    return pad(x, (0, 1), value=1.0) @ weights.to(x)


def fit_logistic(train: Rows, val: Rows, classes: int) -> Tensor:
    """The weights under the ridge that suits held-out rows best, from a path of short fits."""
    x, labels = train.x.float().numpy(force=True), train.y.numpy(force=True)
    model, least = LogisticRegression(max_iter=40, warm_start=True), math.inf
    for ridge in _RIDGES:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.set_params(C=1 / ridge).fit(x, labels)
        weights = torch.zeros(classes, x.shape[1] + 1, device="cpu")
        weights[:, -1] = -math.log(len(x))  # For a class that no training row has.
        weights[model.classes_] = 0
        own = [torch.from_numpy(part).float() for part in (model.coef_, model.intercept_)]
        weights[model.classes_[-len(model.coef_) :]] = torch.column_stack(own)
        if (loss := float(cross_entropy(linear_logits(weights.T, val.x), val.y))) > least:
            break
        least, best = loss, weights.T
    return best

"""How well draws pass for real rows, and how near they come to the training rows."""

import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import StratifiedKFold, cross_val_score
from torch import Tensor


def draws_auc(real: Tensor, draws: Tensor, categorical: list[bool]) -> float:
    """The 3-fold AUC of boosted trees at telling two samples of cells apart. 0.5 is best."""
    x = torch.cat([real, draws]).numpy(force=True)
    trees = HistGradientBoostingClassifier(categorical_features=categorical, random_state=0)
    folds, labels = (
        StratifiedKFold(3, shuffle=True, random_state=0),
        [0] * len(real) + [1] * len(draws),
    )
    return float(cross_val_score(trees, x, labels, cv=folds, scoring="roc_auc").mean())


def draws_nearer(train: Tensor, real: Tensor, draws: Tensor) -> float:
    """The chance that a draw is nearer to the training rows than a held-out row is.

    It is 0.5 for a perfect model, and near 1 for one that copies. Ties count half.

    Example:
        >>> train, real = torch.randn(2, 100, 3)
        >>> draws_nearer(train, real, draws=train)
        1.0
    """
    own, theirs = (
        torch.cat([torch.cdist(rows, train).amin(1) for rows in x.split(512)]).round(decimals=4)
        for x in (draws, real)
    )
    return float(((theirs - own[:, None]).sign().mean() + 1) / 2)

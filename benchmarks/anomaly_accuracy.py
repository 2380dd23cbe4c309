"""The outlier score beside 5 nearest neighbours and Isolation Forest, on real tables.

python -m benchmarks.anomaly_accuracy [--outliers 0.04]

Each trains on half of the normal rows, 3,000 at most, with that share of outliers among them. Ours
gets nine tenths of those, as in a fit.
"""

import argparse
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from sklearn import datasets
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

from benchmarks.fitting import DATA
from lit_pso.pso.starts.outliers import NeighbourDetector

Sets = Iterator[tuple[str, np.ndarray, np.ndarray]]

_MOST_ROWS = 3000


def adbench(*names: str) -> Sets:
    """Each set's name, its rows, and which of them are outliers."""
    for name in names:
        with np.load(DATA / f"anomaly/{name}.npz") as archive:
            yield name, archive["X"], archive["y"].ravel() == 1


def other_tables() -> Sets:
    """Labelled tables, in which one class or one end of the target stands for the outliers."""
    for name, label, is_odd, options in (
        ("magic04.data", 10, lambda y: y == "h", {"header": None}),
        ("winequality-white.csv", "quality", lambda y: y >= 8, {"sep": ";"}),
        ("winequality-red.csv", "quality", lambda y: y <= 4, {"sep": ";"}),
        ("housing.csv", "median_house_value", lambda y: y > 500_000, {}),
        ("taxis.csv", "color", lambda y: y == "green", {}),
        ("penguins.csv", "species", lambda y: y == "Chinstrap", {}),
    ):
        table = pd.read_csv(DATA / "tables" / name, **options).dropna()
        odd = is_odd(table.pop(label)).to_numpy(bool)
        yield name, table.select_dtypes("number").to_numpy(), odd
    for name, label in (("breast_cancer", 0), ("wine", 2), ("digits", 3), ("iris", 1)):
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        yield name, x, y == label


def figures(x: np.ndarray, odd: np.ndarray, outliers: float) -> list[float]:
    """The AUROCs of our score and the peers, and the share of normal p-values under 0.05."""
    rng = np.random.default_rng(2)
    order = rng.permutation(len(x))
    x, odd = x[order].astype(float), odd[order]
    half = min((~odd).sum() // 2, _MOST_ROWS)
    trains = np.where(
        odd, odd.cumsum() <= min(outliers * half, odd.sum() / 2), (~odd).cumsum() <= half
    )
    train, tested = (
        rng.permutation(x[trains]),
        rng.permutation(np.flatnonzero(~trains))[:_MOST_ROWS],
    )
    test, odd = x[tested], odd[tested]
    detector, kept = NeighbourDetector([0] * x.shape[1]), int(0.9 * len(train))
    detector.fit(torch.tensor(train[:kept]), torch.arange(kept))
    found, scale = detector(torch.tensor(test)), StandardScaler().fit(train).transform
    scores = [
        found.score,
        NearestNeighbors().fit(scale(train)).kneighbors(scale(test))[0].mean(1),
        -IsolationForest(random_state=0).fit(train).score_samples(test),
    ]
    return [*(roc_auc_score(odd, s) for s in scores), (found.p_value.numpy()[~odd] < 0.05).mean()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outliers", type=float, default=0.0)
    share = parser.parse_args().outliers
    print("Ours, 5 neighbours, the forest, and p < 0.05")
    for label, sets in {
        "six of ADBench": adbench("Ionosphere", "Pima", "Wilt", "fault", "optdigits", "shuttle"),
        "six more": adbench("PageBlocks", "SpamBase", "cardio", "letter", "satellite", "thyroid"),
        "labelled tables": other_tables(),
    }.items():
        rows = {name: np.array(figures(x, odd, share)) for name, x, odd in sets}
        for name, row in [*rows.items(), (f"Mean, {label}", np.mean(list(rows.values()), 0))]:
            print(f"{name}: {row.round(3)}", flush=True)

"""`anomaly.yaml` beside 5 nearest neighbours and Isolation Forest, on twelve ADBench sets.

python -m benchmarks.anomaly_accuracy [--outliers 0.04]

Each trains on half of the normal rows, with that share of outliers among them. Settings were chosen
on the first six sets, under another split.
"""

import argparse

import numpy as np
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

from benchmarks.fitting import DATA, fit
from lit_pso.data import TensorData

HALVES = {
    "chosen on": ("Ionosphere", "Pima", "Wilt", "fault", "optdigits", "shuttle"),
    "others": ("PageBlocks", "SpamBase", "cardio", "letter", "satellite", "thyroid"),
}


def figures(name: str, outliers: float) -> list[float]:
    """The AUROCs of our score, our density, and the peers; and the share of p-values under 0.05."""
    with np.load(DATA / f"anomaly/{name}.npz") as archive:
        order = np.random.default_rng(1).permutation(len(archive["y"]))
        x, odd = archive["X"][order].astype(float), archive["y"].ravel()[order] == 1
    half = (~odd).sum() // 2
    trains = np.where(
        odd, odd.cumsum() <= min(outliers * half, odd.sum() / 2), (~odd).cumsum() <= half
    )
    train, test, odd = x[trains], x[~trains], odd[~trains]
    model = fit("anomaly", TensorData(train, dequantise=True), 0)[0]
    found, scale = model.oddness(test), StandardScaler().fit(train).transform
    scores = [
        found.score,
        -model.log_prob(test),
        NearestNeighbors().fit(scale(train)).kneighbors(scale(test))[0].mean(1),
        -IsolationForest(random_state=0).fit(train).score_samples(test),
    ]
    return [*(roc_auc_score(odd, s) for s in scores), (found.p_value.numpy()[~odd] < 0.05).mean()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outliers", type=float, default=0.0)
    share = parser.parse_args().outliers
    print("Ours, our density alone, 5 neighbours, the forest, and p < 0.05")
    for label, names in HALVES.items():
        rows = {name: np.array(figures(name, share)) for name in names}
        for name, row in [*rows.items(), (f"Mean, {label}", np.mean(list(rows.values()), 0))]:
            print(f"{name}: {row.round(3)}", flush=True)

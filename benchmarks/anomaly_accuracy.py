"""`anomaly.yaml` against Isolation Forest, each trained on normal rows only.

The config's blur and warp were chosen on a fifth of the normal rows and some of the anomalies of
each set. Those rows are left out here.
"""

import numpy as np
import torch
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score

from benchmarks.fitting import DATA, fit
from lit_pso.data import TensorData


def aurocs(name: str) -> list[float]:
    """Ours, ours with no blur, and the forest's mean over five seeds."""
    with np.load(DATA / f"anomaly/{name}.npz") as archive:
        x, odd = archive["X"].astype(float), archive["y"].ravel() == 1
    place = np.random.default_rng(0).random(len(x))
    train = x[~odd & (place < 0.6)]
    test = (place >= 0.8) | (odd & (place >= 0.3) & (place < 0.6))
    data = TensorData(train, test_fraction=0, dequantise=True)
    models = [fit("anomaly", data, 0, **changes)[0] for changes in ({}, {"blur": 0})]
    ours = [roc_auc_score(odd[test], -model.log_prob(x[test])) for model in models]
    forests = [IsolationForest(random_state=seed).fit(train) for seed in range(5)]
    peer = np.mean([roc_auc_score(odd[test], -forest.score_samples(x[test])) for forest in forests])
    return [*ours, peer]


if __name__ == "__main__":
    torch.set_num_threads(1)
    results = {name: aurocs(name) for name in ("thyroid", "cardio", "shuttle")}
    for label, row in [*results.items(), ("mean", np.mean(list(results.values()), 0))]:
        print(f"{label}: ours {row[0]:.3f}, with no blur {row[1]:.3f}, forest {row[2]:.3f}")

"""Compare `gp_classification.yaml` with scikit-learn's classifiers on MAGIC, on the same split.

python -m benchmarks.gp_classification
"""

import tempfile
import time
from pathlib import Path

import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from benchmarks.gp_tools import data_path, fit
from lit_pso.metrics import CalibrationError


def show(name: str, seconds: float, probs: Tensor, labels: Tensor) -> None:
    """Print a classifier's figures, with standard errors over the test rows."""
    hits = (probs.argmax(1) == labels).double()
    scores = probs.gather(1, labels[:, None]).log()
    root = len(labels) ** 0.5
    print(
        f"{name:20}{seconds:5.1f} s  accuracy {hits.mean():.1%} +- {hits.std() / root:.1%}  "
        f"LL {scores.mean():.3f} +- {scores.std() / root:.3f}  "
        f"calibration error {CalibrationError()(probs, labels):.3f}"
    )


def main() -> None:
    """Fit all three. The peers also get the validation rows to train on."""
    with tempfile.TemporaryDirectory() as scratch:
        data = {"path": data_path("tables/magic04.data"), "target": -1}
        run = fit("classification", Path(scratch), data)
    train, val, test = map(run.data.split, ("train", "val", "test"))
    show("SOLVE-GP", run.seconds, run.model(test.x).probs.detach(), test.y)
    peers = {
        "logistic regression": make_pipeline(StandardScaler(), LogisticRegression()),
        "gradient boosting": HistGradientBoostingClassifier(max_iter=1000, random_state=0),
    }
    for name, peer in peers.items():
        start = time.perf_counter()
        peer.fit(torch.cat([train.x, val.x]).numpy(), torch.cat([train.y, val.y]).numpy())
        seconds = time.perf_counter() - start
        show(name, seconds, torch.from_numpy(peer.predict_proba(test.x.numpy())), test.y)


if __name__ == "__main__":
    main()

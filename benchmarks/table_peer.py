"""TabularARGN on the rows that `benchmarks.table_draws` left, for as long as our fit took.

python -m benchmarks.table_peer runs/tables adult=3.3 taxis=1.8 randhie=3.3

It needs `pip install mostlyai-engine`, which pins torch, so give it an environment of its own. Each
table is followed by its minutes of training.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from mostlyai.engine import TabularARGN
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import StratifiedKFold, cross_val_score


def auc(real: pd.DataFrame, draws: pd.DataFrame) -> float:
    """As `lit_pso.metrics.draws.draws_auc`, which this environment cannot import."""
    numbers = list(real.select_dtypes("number"))
    types = {name: float if name in numbers else "category" for name in real}
    x = pd.concat([real, draws.astype(object).where(draws.notna(), np.nan)]).astype(types)
    trees = HistGradientBoostingClassifier(categorical_features="from_dtype", random_state=0)
    labels, folds = np.arange(len(x)) < len(real), StratifiedKFold(3, shuffle=True, random_state=0)
    return float(cross_val_score(trees, x, labels, cv=folds, scoring="roc_auc").mean())


if __name__ == "__main__":
    for name, minutes in (argument.split("=") for argument in sys.argv[2:]):
        train, test = (pd.read_csv(Path(sys.argv[1], f"{name}_{p}.csv")) for p in ("train", "test"))
        with tempfile.TemporaryDirectory() as folder:
            model = TabularARGN(max_training_time=float(minutes), workspace_dir=folder, verbose=0)
            start = time.process_time()
            model.fit(train)
            seconds = time.process_time() - start
            figures = [auc(test, model.sample(len(test))) for _ in range(3)]
        print(f"{name}, {seconds:.0f} s: AUC {np.mean(figures):.3f}", flush=True)

"""Imputing a fifth of the cells, beside scikit-learn's `IterativeImputer` on forests.

python -m benchmarks.table_imputing [TABLE ...]

Both see only the table with its gaps.
Each line has the numbers' mean RMSE in standard deviations, and the categories' mean error rate.
"""

import argparse
import time
import warnings

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer

from benchmarks.fitting import DATA, fit
from lit_pso.data import TensorData
from lit_pso.data.coding import decode

_MARK = 0.125  # Added to the indices of labels, so that a forest can tell them from numbers.


def errors(filled: pd.DataFrame, truth: pd.DataFrame, removed: pd.DataFrame) -> str:
    """The two figures."""
    numbers = list(truth.select_dtypes("number"))
    misses = (filled[numbers].astype(float) - truth[numbers])[removed[numbers]] / truth[
        numbers
    ].std()
    wrong = [(filled[c] != truth[c])[removed[c]].mean() for c in truth if c not in numbers]
    return f"{((misses**2).mean() ** 0.5).mean():.3f}, {np.mean(wrong):.1%}"


class Forest(BaseEstimator):
    """A forest of the kind that suits its target, as in MissForest (Stekhoven and Buhlmann)."""

    def fit(self, x: np.ndarray, y: np.ndarray) -> "Forest":
        self.mark_ = _MARK * (y % 1 == _MARK).all()
        kind = RandomForestClassifier if self.mark_ else RandomForestRegressor
        self.forest_ = kind(40, min_samples_leaf=2, max_features=0.4, random_state=0)
        self.forest_.fit(x, y - self.mark_)
        return self

    def predict(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(self.forest_.predict(x) + self.mark_)


def by_forests(gappy: pd.DataFrame) -> pd.DataFrame:
    """Four rounds of 40 trees."""
    labels = {
        name: gappy[name].astype("category").cat for name in gappy.select_dtypes(exclude="number")
    }
    table = gappy.assign(
        **{name: c.codes.where(c.codes >= 0) + _MARK for name, c in labels.items()}
    )
    table = table.astype(float)
    with warnings.catch_warnings(action="ignore"):
        table[:] = IterativeImputer(Forest(), max_iter=4, tol=0).fit_transform(table.to_numpy())
    return table.assign(
        **{name: c.categories[table[name].astype(int)] for name, c in labels.items()}
    )


def compare(name: str) -> None:
    """Print both methods' figures on one table."""
    truth = pd.read_csv(DATA / f"tables/{name}.csv", skipinitialspace=True)
    removed = truth.notna() & (np.random.default_rng(0).random(truth.shape) < 0.2)
    gappy = truth.mask(removed)
    model, seconds = fit("density", TensorData(gappy, missing="keep"), 0)
    ours = decode(model.impute(gappy).cells, model.schema)
    print(f"{name}: ours {errors(ours, truth, removed)} in {seconds:.0f} s", flush=True)
    start, theirs = time.process_time(), by_forests(gappy)
    print(
        f"  forests {errors(theirs, truth, removed)} in {time.process_time() - start:.0f} s",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["penguins", "housing", "adult"])
    for table in parser.parse_args().tables:
        compare(table)

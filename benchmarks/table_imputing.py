"""Imputing a fifth of the cells, beside scikit-learn's `IterativeImputer` on forests.

python -m benchmarks.table_imputing [TABLE ...]

Both see only the table with its gaps. The peer takes categories one-hot, and the largest wins.
Each line has the numbers' mean RMSE in standard deviations, and the categories' mean error rate.
"""

import argparse
import time
import warnings

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestRegressor
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer

from benchmarks.fitting import DATA, fit
from lit_pso.data import TensorData
from lit_pso.data.coding import decode

_ROWS = 8000  # The peer takes minutes even so.


def errors(filled: pd.DataFrame, truth: pd.DataFrame, removed: pd.DataFrame) -> str:
    """The two figures."""
    numbers = list(truth.select_dtypes("number"))
    misses = (filled[numbers].astype(float) - truth[numbers])[removed[numbers]] / truth[
        numbers
    ].std()
    wrong = [(filled[c] != truth[c])[removed[c]].mean() for c in truth if c not in numbers]
    return f"{((misses**2).mean() ** 0.5).mean():.3f}, {np.mean(wrong):.1%}"


def by_forests(gappy: pd.DataFrame) -> pd.DataFrame:
    """Three rounds of 30 trees. Labels with under 1% of the rows are not predicted, for speed."""
    labels = [name for name in gappy if not pd.api.types.is_numeric_dtype(gappy[name])]
    hot = {
        name: pd.get_dummies(gappy[name], dtype=float).mask(gappy[name].isna(), axis=0)
        for name in labels
    }
    hot = {name: part.loc[:, part.mean() > 0.01] for name, part in hot.items()}
    wide = pd.concat({"numbers": gappy.drop(columns=labels), **hot}, axis=1)
    forest = RandomForestRegressor(30, min_samples_leaf=2, max_features=0.4, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        wide[:] = IterativeImputer(forest, max_iter=3, random_state=0).fit_transform(
            wide.to_numpy()
        )
    return wide["numbers"].assign(**{name: wide[name].idxmax(axis=1) for name in labels})


def compare(name: str) -> None:
    """Print both methods' figures on one table."""
    truth = pd.read_csv(DATA / f"tables/{name}.csv", skipinitialspace=True).sample(
        frac=1, random_state=0
    )[:_ROWS]
    truth = truth.reset_index(drop=True)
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

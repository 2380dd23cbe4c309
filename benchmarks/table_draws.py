"""Draws of mixed tables: how well boosted trees tell them from a held-out fifth of the rows.

python -m benchmarks.table_draws [--config density] [TABLE ...]

Each table's training and held-out rows stay in runs/tables, for `benchmarks.table_peer`.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from benchmarks.fitting import DATA, fit, tested
from datamodules import Table
from lit_pso.data.coding import decode
from lit_pso.metrics.draws import draws_auc
from lit_pso.modules.pso.drawing import valid_draws

TABLES: dict[str, dict[str, Any]] = {
    "adult": {},
    "taxis": {"exclude": ["pickup", "dropoff", "pickup_zone", "dropoff_zone"]},
    "randhie": {},
}
_REPEATS = 3


def invalid_rows(draws: pd.DataFrame, real: pd.DataFrame) -> int:
    """Those with a new label, a fraction among whole numbers, or a sign that no real row has."""
    bad = np.zeros(len(draws), bool)
    for name, column in real.items():
        own = draws[name]
        if pd.api.types.is_numeric_dtype(column):
            valid = ((own >= 0) | (column < 0).any()) & ((own % 1 == 0) | (column % 1 > 0).any())
        else:
            valid = own.isin(column.str.strip())
        bad |= ~valid.fillna(False).where(own.notna(), column.isna().any()).to_numpy(bool)
    return int(bad.sum())


def measure(name: str, config: str, folder: Path) -> None:
    """Print one table's figures, with the surface and without."""
    path = DATA / f"tables/{name}.csv"
    file = pd.read_csv(path).drop(columns=TABLES.get(name, {}).get("exclude", []))
    file = file.sample(frac=1, random_state=0)
    files = {part: folder / f"{name}_{part}.csv" for part in ("train", "test")}
    file[len(file) // 5 :].to_csv(files["train"], index=False)
    file[: len(file) // 5].to_csv(files["test"], index=False)
    data = Table(files["train"], test_path=files["test"], missing="keep")
    model, seconds = fit(config, data, 0)
    real, schema = data.split("test").x, model.schema
    labels = [0 < len(column.categories or ()) < 256 for column in schema.inputs]
    samplers = {"ours": model.sample}
    if config == "density":
        samplers["down density"] = partial(valid_draws, model, model.density.down.sample)
    print(f"{name}, {seconds:.0f} s:", {k: round(v, 3) for k, v in tested(model, data).items()})
    for label, sample in samplers.items():
        draws = [model.with_gaps(sample(len(real))) for _ in range(_REPEATS)]
        auc = np.mean([draws_auc(real, each, labels) for each in draws])
        invalid = invalid_rows(decode(torch.cat(draws), schema), file)
        print(f"  {label}: AUC {auc:.3f}, {invalid} invalid rows", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(TABLES))
    parser.add_argument("--config", default="density")
    parser.add_argument("--folder", type=Path, default=Path("runs/tables"))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for table in arguments.tables:
        measure(table, arguments.config, arguments.folder)

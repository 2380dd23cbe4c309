"""The drift report: how often it cries wolf, and whether it names the columns that moved.

Name parts to run only those.
"""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.fitting import fit, tested
from lit_pso.data import TwoTensors
from lit_pso.metrics.drift import DriftReport

PAIRS = 200
MOVED = 4, 13


def table(rows: int, columns: int) -> Tensor:
    """Correlated columns, of which every third is skewed and the last has few values."""
    x = torch.randn(rows, columns) + 0.5 * torch.randn(rows, 1)
    x[:, ::3], x[:, -1] = x[:, ::3].exp(), x[:, -1].round()
    return x


def report(up: Tensor, down: Tensor, seed: int, **changes: Any) -> DriftReport:
    """That of a `test` after a fit."""
    model, _ = fit("ratio", data := TwoTensors(up, down, seed=seed), seed, **changes)
    tested(model, data)
    found: DriftReport = model.test_report
    return found


def level() -> None:
    """The share of small p-values among pairs of one distribution, of 200 and 300 rows."""
    values = []
    for seed in range(PAIRS):
        torch.manual_seed(seed)
        values.append(report(table(200, 4), table(300, 4), seed).p_value)
    print(*(f"{np.mean(np.less(values, p)):.1%} under {p}," for p in (0.05, 0.2, 0.5)), flush=True)


def planted() -> None:
    """The first columns of the report, where two of 20 are shifted by 0.3 standard deviations."""
    found = 0
    for seed in range(5):
        torch.manual_seed(seed)
        up, down = table(1000, 20), table(1000, 20)
        up[:, MOVED] += 0.3 * down[:, MOVED].std(0)
        drift = report(up, down, seed)
        found += set(first := list(drift.columns)[:2]) == {f"x{index}" for index in MOVED}
        print(f"seed {seed}: p {drift.p_value:.2g}, first", *first, flush=True)
    print(f"The shifted columns come first in {found} of 5.")


PARTS = {part.__name__: part for part in (level, planted)}

if __name__ == "__main__":
    torch.set_num_threads(1)
    for chosen in sys.argv[1:] or PARTS:
        PARTS[chosen]()

"""`ratio.yaml` and `mutual_information.yaml` against known answers, and against densratio.

Name parts to run only those. The first needs `pip install densratio`.
"""

import sys
import time
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from benchmarks import ratio_problems as problems
from benchmarks.fitting import DATA, fit, tested
from lit_pso.data import TensorData, TwoTensors

ROWS = 5000
SEEDS = range(3)


def fitted(pair: problems.Pair, seed: int, **changes: Any) -> tuple[Any, TwoTensors, float]:
    """A model of so many rows of each side, its data, and the seconds that it took."""
    torch.manual_seed(seed)
    data = TwoTensors(pair[0].sample((ROWS,)), pair[1].sample((ROWS,)), seed=seed)
    model, seconds = fit("ratio", data, seed, **changes)
    return model, data, seconds


def rmse() -> None:
    """The log-ratio's error at fresh numerator rows. densratio cross-validates its own settings."""
    from densratio import densratio

    for make in (problems.gaussians, problems.mixture, problems.heavy_tailed):
        for d in (5, 10):
            pair, rows = make(d), []
            for seed in SEEDS:
                model, data, seconds = fitted(pair, seed)
                x = pair[0].sample((ROWS,))
                truth = problems.log_ratio(pair, x)
                np.random.seed(seed)  # noqa: NPY002  # Its kernel centres come from there.
                start, samples = time.process_time(), [side.numpy() for side in data.samples]
                grid = {"sigma_range": [0.7, 1, 1.5, 2, 3, 5], "lambda_range": [1e-3, 1e-2, 0.1]}
                peer = densratio(*samples, method="uLSIF", verbose=False, **grid)
                theirs = torch.tensor(peer.compute_density_ratio(x.numpy())).clamp_min(1e-3).log()
                errors = [(h - truth).square().mean().sqrt() for h in (model.log_ratio(x), theirs)]
                rows.append([*map(float, errors), seconds, time.process_time() - start])
            ours, other, *times = np.mean(rows, 0)
            print(
                f"{make.__name__} {d}-D: {ours:.3f} in {times[0]:.0f} s, densratio {other:.3f} in "
                f"{times[1]:.0f} s, ratio {ours / other:.2f}",
                flush=True,
            )


def kl() -> None:
    """The `test/kl` of each seed, for equal distributions and for far-apart ones."""
    same = problems.heavy_tailed(10)[1]
    cases: dict[str, problems.Pair] = {
        "equal Gaussians": problems.shifted(10, 0),
        "equal, heavy-tailed": (same, same),
        "far Gaussians": problems.shifted(10, 20),
        "far mixture": problems.mixture(10, 6.42),
        "far Laplace": problems.laplace(10, 2.95),
        "narrow modes": problems.narrow_modes(10),
    }
    for name, pair in cases.items():
        truth = problems.log_ratio(pair, pair[0].sample((200_000,))).mean()
        default, direct = (
            np.round([tested(*fitted(pair, seed, **changes)[:2])["test/kl"] for seed in SEEDS], 3)
            for changes in ({}, {"gaussian_start": False, "bridges": 1})
        )
        print(f"{name}: true {truth:.2f}, estimates {default}, surface alone {direct}", flush=True)


def wine() -> None:
    """The gap between held-out column means, in standard deviations, before and after."""
    white, red = (
        pd.read_csv(DATA / f"tables/winequality-{c}.csv", sep=";") for c in ("white", "red")
    )
    good, white, red = (t.drop(columns="quality") for t in (white[white.quality >= 7], white, red))
    for seed in range(5):
        data = TwoTensors(good, white, test_fraction=0.4, seed=seed)
        model, _ = fit("ratio", data, seed)
        up, down = model.sides(data.split("test"))
        weights = model.weights(down)

        def gap(mean: Tensor, up: Tensor = up, down: Tensor = down) -> float:
            return float(((up.mean(0) - mean) / down.std(0)).norm())

        before, after = gap(down.mean(0)), gap(weights @ down / weights.sum())
        print(
            f"good wines {seed}: {before:.2f} to {after:.2f}, {1 - after / before:.0%} closed, "
            f"effective share {model.efficiency:.2f}, warning {model.overlap_warning}",
            flush=True,
        )
    print("red wines:", fit("ratio", TwoTensors(red, white), 0)[0].overlap_warning)


def information() -> None:
    """10 + 10 Gaussian columns and 50,000 rows; then with each column cubed, and with no start."""
    for nats in (0, 1, 2, 4):
        torch.manual_seed(nats)
        x, y = problems.dependent_gaussians(50_000, nats)
        found = []
        for power, start in ((1, True), (3, True), (1, False)):
            data = TensorData(x**power, given=y**power)
            model, seconds = fit("mutual_information", data, 0, gaussian_start=start)
            found.append(f"{tested(model, data)['test/mutual_information']:.3f} ({seconds:.0f} s)")
        print(f"{nats} nats:", *found, flush=True)


PARTS = {part.__name__: part for part in (rmse, kl, wine, information)}

if __name__ == "__main__":
    torch.set_num_threads(1)
    for chosen in sys.argv[1:] or PARTS:
        PARTS[chosen]()

"""`ratio.yaml` and `mutual_information.yaml` against known answers, and against classifiers.

Name parts to run only those. `peers` scores the peers on the rows of `rmse`, and needs
`pip install densratio`.
"""

import copy
import sys
import time
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.feature_selection import mutual_info_regression
from torch import Tensor

from benchmarks import ratio_problems as problems
from benchmarks.fitting import DATA, fit, tested
from benchmarks.ratio_peers import PEERS
from lit_pso.data import TensorData, TwoTensors

ROWS = 5000
SEEDS = range(2)
CASES = [
    *(
        (make, d)
        for make in (problems.gaussians, problems.mixture, problems.heavy_tailed)
        for d in (5, 10)
    ),
    *(
        (make, 5)
        for make in (problems.checkerboard, problems.ripples, problems.skewed, problems.rules)
    ),
]


def drawn(pair: problems.Pair, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """The rows of each side, and fresh rows of the numerator."""
    torch.manual_seed(seed)
    return pair[0].sample((ROWS,)), pair[1].sample((ROWS,)), pair[0].sample((ROWS,))


def start_alone(model: Any) -> Any:
    """A fitted model without its trees and networks, and so with its fitted densities alone."""
    ratio = (start := copy.deepcopy(model)).ratio
    for tensor in (ratio.trees.leaves, *ratio.surface.parameters()):
        tensor.zero_()
    if not ratio.is_bridged:
        ratio.calibrate(model.fit_rows)
    return start


def _error(found: Tensor | np.ndarray, pair: problems.Pair, x: Tensor) -> float:
    return float((torch.as_tensor(found) - problems.log_ratio(pair, x)).square().mean().sqrt())


def rmse() -> None:
    """The log-ratio's error at fresh numerator rows."""
    for make, d in CASES:
        pair, rows = make(d), []
        for seed in SEEDS:
            up, down, x = drawn(pair, seed)
            model, seconds = fit("ratio", TwoTensors(up, down, seed=seed), seed)
            errors = (_error(own.log_ratio(x), pair, x) for own in (model, start_alone(model)))
            rows.append([*errors, seconds])
        ours, start, seconds = np.mean(rows, 0)
        print(
            f"{make.__name__} {d}-D: {ours:.3f} in {seconds:.0f} s, start {start:.3f}", flush=True
        )


def peers() -> None:
    """The same for each peer. They learn from all rows, where ours leaves a fifth out."""
    for make, d in CASES:
        pair, found = make(d), []
        for name, peer in PEERS.items():
            began, errors = time.process_time(), []
            for seed in SEEDS:
                up, down, x = drawn(pair, seed)
                errors.append(_error(peer(up.numpy(), down.numpy())(x.numpy()), pair, x))
            seconds = (time.process_time() - began) / len(SEEDS)
            found.append(f"{name} {np.mean(errors):.3f} in {seconds:.0f} s")
        print(f"{make.__name__} {d}-D:", ", ".join(found), flush=True)


def kl() -> None:
    """The `test/kl` of each seed, for equal distributions and for far-apart ones."""
    same = problems.heavy_tailed(10)[1]
    cases: dict[str, problems.Pair] = {
        "narrow modes": problems.narrow_modes(10),
        "far Laplace": problems.laplace(10, 2.95),
        "far mixture": problems.mixture(10, 6.42),
        "equal, heavy-tailed": (same, same),
    }
    for name, pair in cases.items():
        truth, found = problems.log_ratio(pair, pair[0].sample((200_000,))).mean(), []
        for seed in SEEDS:
            data = TwoTensors(*drawn(pair, seed)[:2], seed=seed)
            model, seconds = fit("ratio", data, seed)
            start = start_alone(model).log_ratio(model.sides(data.split("test"))[0]).mean()
            value, error = map(tested(model, data).get, ("test/kl", "test/kl_se"))
            found.append(f"{value:.2f} +- {error:.2f} (start {start:.2f}, {seconds:.0f} s)")
        print(f"{name}: true {truth:.2f},", ", ".join(found), flush=True)


def weighted() -> None:
    """The error in 2-D, where weights turn a numerator twice as wide into a standard Gaussian."""
    pair = problems.shifted(2, 0.25)[::-1]
    for seed in range(3):
        up, down, x = drawn(pair, seed)
        weight = (-3 * (2 * up).square().sum(1) / 8).exp()
        model, _ = fit("ratio", TwoTensors(2 * up, down, numerator_weight=weight, seed=seed), seed)
        ours, start = (_error(own.log_ratio(x), pair, x) for own in (model, start_alone(model)))
        print(f"weighted {seed}: {ours:.3f}, start {start:.3f}", flush=True)


def wavy() -> None:
    """The information between a column and its noisy sine, from 500 rows."""
    rows = []
    for seed in range(5):
        torch.manual_seed(seed)
        x, y, truth = problems.wavy(500)
        model, seconds = fit("mutual_information", data := TensorData(y, given=x, seed=seed), seed)
        start = start_alone(model)
        found = [tested(own, data)["test/mutual_information"] for own in (model, start)]
        rows.append([*found, mutual_info_regression(x, y[:, 0], random_state=0)[0]])
    print(f"true {truth:.3f}, {seconds:.0f} s")
    for name, values in zip(("ours", "start", "neighbours"), np.transpose(rows), strict=True):
        print(f"  {name} {values.mean():.3f}, from {values.min():.3f} to {values.max():.3f}")


def wine() -> None:
    """The gap between held-out column means, in standard deviations, before and after."""
    white, red = (
        pd.read_csv(DATA / f"tables/winequality-{c}.csv", sep=";") for c in ("white", "red")
    )
    good, white, red = (t.drop(columns="quality") for t in (white[white.quality >= 7], white, red))
    for seed in range(3):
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
    """10 + 10 Gaussian columns and 50,000 rows, and then with each column cubed."""
    for nats in (1, 4):
        torch.manual_seed(nats)
        x, y = problems.dependent_gaussians(50_000, nats)
        found = []
        for power in (1, 3):
            data = TensorData(x**power, given=y**power)
            model, seconds = fit("mutual_information", data, 0)
            found.append(f"{tested(model, data)['test/mutual_information']:.3f} ({seconds:.0f} s)")
        print(f"{nats} nats:", *found, flush=True)


PARTS = {part.__name__: part for part in (rmse, peers, kl, weighted, wavy, wine, information)}

if __name__ == "__main__":
    torch.set_num_threads(1)
    for chosen in sys.argv[1:] or PARTS:
        PARTS[chosen]()

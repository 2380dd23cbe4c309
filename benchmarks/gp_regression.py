"""Race `gp_regression.yaml` against stock GPyTorch SVGP on split 0 of a data set.

python -m benchmarks.gp_regression kin40k --stock-seconds 240
python -m benchmarks.gp_regression protein
"""

import argparse
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from sklearn.cluster import KMeans
from torch import Tensor

from benchmarks.gp_tools import AdamOnElbo, StockSVGP, fit, write_split
from lit_pso.gp import initialize_kernel

QUICK = {"hyper_steps": 30, "hyper_rows": 512, "float64": False}
SETTINGS = {
    "quick, 512 + 512": QUICK | {"inducing": [512, 512]},
    "quick, 1,024 + 1,024": QUICK | {"inducing": [1024, 1024]},
    "default": {},
}
# GPyTorch has a faster step for batches larger than its 1,024 inducing points.
STOCK_BATCH = 1200


def stock_curve(train: Tensor, test: Tensor, times: list[float]) -> Iterator[dict[str, float]]:
    """Yield stock SVGP's test metrics after each training time. Only its steps are timed."""
    torch.manual_seed(0)
    x, y = train[:, :-1], train[:, -1]
    centres = KMeans(1024, init="random", max_iter=10, n_init=1, random_state=0).fit(x)
    model = StockSVGP(torch.from_numpy(centres.cluster_centers_).float())
    initialize_kernel(model.covar_module, x, y)
    step, spent, whole = AdamOnElbo(model, len(x)), 0.0, len(x) - len(x) % STOCK_BATCH
    epochs = (torch.randperm(len(x))[:whole].split(STOCK_BATCH) for _ in itertools.count())
    batches = itertools.chain.from_iterable(epochs)
    for limit in times:
        while spent < limit:
            rows = next(batches)
            spent += step(x[rows], y[rows])
        with torch.no_grad():
            predicted = step.likelihood(model(test[:, :-1]))
        normal = torch.distributions.Normal(predicted.mean, predicted.stddev)
        errors = test[:, -1] - normal.mean
        yield {
            "seconds": spent,
            "rmse": errors.square().mean().sqrt().item(),
            "log_likelihood": normal.log_prob(test[:, -1]).mean().item(),
            "coverage": (errors.abs() <= 1.96 * normal.stddev).float().mean().item(),
        }


def show(name: str, result: dict[str, float]) -> None:
    """Print one row of the table."""
    figures = "{seconds:6.1f} s  RMSE {rmse:.4f}  LL {log_likelihood:6.3f}  coverage {coverage:.1%}"
    print(f"{name:22}{figures.format(**result)}", flush=True)


def main() -> None:
    """Fit each setting, then give stock SVGP the same times and `--stock-seconds`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["kin40k", "protein"])
    parser.add_argument("--stock-seconds", type=float, default=0)
    args, ours = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        data = write_split(args.name, Path(scratch))
        for name, settings in SETTINGS.items():
            run = fit("regression", Path(scratch), data, settings)
            ours[name] = run.test() | {"seconds": run.seconds}
            show(name, ours[name])
        train, test = (
            torch.from_numpy(np.load(data[key])).float() for key in ("path", "test_path")
        )
    times = sorted(filter(None, [args.stock_seconds, *(row["seconds"] for row in ours.values())]))
    for last in stock_curve(train, test, times):
        show("stock SVGP, 1,024", last)
    for name, row in ours.items():
        if row["rmse"] <= last["rmse"]:
            print(f"{name} passes stock's last RMSE {last['seconds'] / row['seconds']:.1f}x sooner")


if __name__ == "__main__":
    main()

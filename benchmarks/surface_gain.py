"""What the surface of `density.yaml` adds to its own down density, on the test rows of some tables.

The parts are its network alone; that pooled with the down density's experts, which is the default;
and both with the distances to training rows that `neighbours` adds. Name tables to run only those.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from benchmarks.fitting import DATA, fit
from datamodules import Table
from lit_pso.pso import TiltedDensity

DRAWS = 2**15
TABLES: dict[str, tuple[str, dict[str, Any]]] = {
    "red": ("tables/winequality-red.csv", {"exclude": ["quality"]}),
    "white": ("tables/winequality-white.csv", {"exclude": ["quality"]}),
    "magic": ("tables/magic04.data", {"exclude": [-1]}),
    "housing": ("tables/housing.csv", {"exclude": ["ocean_proximity"], "missing": "drop"}),
    "kin40k": ("regression/kin40k/data.csv.gz", {}),
    "wilt": ("anomaly/Wilt.npz", {}),
    "protein": ("regression/protein/data.csv.gz", {"exclude": [-1]}),
}


def network_gain(density: TiltedDensity, x: Tensor) -> Tensor:
    """The mean gain at some points, were the network all of the surface."""
    return density.tilt(x).mean() - density.tilt(density.down.sample(DRAWS)).exp().mean().log()


def measure(name: str) -> None:
    """Print the gains in nats, and how much better the down density finds its training rows."""
    path, options = TABLES[name]
    model, seconds = fit("density", data := Table(DATA / path, **options), 0, neighbours=40_000)
    train, val, test = (model.scaled(data.split(part).x) for part in ("train", "val", "test"))
    density = model.density
    (log_down, gain), ess = density.parts(test), float(density.efficiency)
    overfit = density.down.log_prob(train[:: len(train) // 5000 + 1]).mean() - log_down.mean()
    down = (log_down + model.scaling.log_det(data.split("test").x)).mean()
    experts = gain.mean()
    if len(density.pooled.neighbours.points):
        density.pool(train[:0], val, density.down.sample(DRAWS))
        experts = density.log_tilt(test).mean() if density.is_pooled else torch.nan
    print(
        f"{name}: down {down:.2f} ({overfit:+.2f} on its own rows), network "
        f"{network_gain(density, test):.2f}, with experts {experts:.2f}, in all {gain.mean():.2f} "
        f"+- {gain.std() / len(gain) ** 0.5:.2f}, ess {ess:.2f}, {seconds:.0f} s",
        flush=True,
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for chosen in sys.argv[1:] or TABLES:
        measure(chosen)

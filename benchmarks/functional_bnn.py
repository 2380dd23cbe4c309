"""The functional BNN on the periodic toy, against the exact GP with the same prior and noise.

python -m benchmarks.functional_bnn

A second fit, with an RBF prior, shows that the prior carries the curve and the network does not.
"""

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.distributions import Normal

from benchmarks.fitting import fit
from benchmarks.processes import ROOT
from datamodules import Periodic
from lit_pso.data import Batch
from lit_pso.modules import FunctionalBNN
from lit_pso.plots.colours import ORANGE
from lit_pso.plots.functions import draw_functions
from lit_pso.priors import GPPrior

GRID = torch.linspace(-5, 5, 400, dtype=torch.float64)
_RBF = {"kernel": {"class_path": "gpytorch.kernels.RBFKernel"}}
PRIORS: dict[str, dict] = {
    "periodic + RBF prior": {},
    "RBF prior": {"prior": {"class_path": "lit_pso.priors.GPPrior", "init_args": _RBF}},
}


def exact_posterior(model: FunctionalBNN, train: Batch) -> Normal:
    """The posterior of f on the grid, in the data's units."""
    assert isinstance(model.prior, GPPrior)
    z, y = model.input_scaling(train.x), model.target_scaling(train.y)[:, 0]
    grid, kernel = model.input_scaling(GRID[:, None]), model.prior.kernel
    cross = kernel(grid, z).to_dense()
    gain = cross @ model.prior.distribution(z, model.noise).precision_matrix
    std = (kernel(grid, diag=True) - (gain * cross).sum(1)).sqrt()
    return Normal(model.target_scaling.inverse(gain @ y), std * model.target_scaling.std)


def summary(found: Normal, where: Tensor) -> str:
    """The RMSE against the true f, the mean spread, and how much of f the 95% band holds."""
    errors, std = (found.mean - Periodic.function(GRID))[where], found.stddev[where]
    held = (errors.abs() < 1.96 * std).double().mean()
    return f"RMSE {errors.square().mean().sqrt():.3f}, sd {std.mean():.3f}, holds {held:.0%}"


if __name__ == "__main__":
    data, figure = Periodic(), Figure((10, 5.5), layout="constrained")
    train, distance = data.split("train"), GRID.abs()
    assert train.y is not None
    regions = {"at the data": (distance > 0.5) & (distance < 2), "beyond": distance > 2}
    for panel, (name, changes) in zip(figure.subplots(2), PRIORS.items(), strict=True):
        model, seconds = fit("examples/fbnn_periodic", data, seed=0, **changes)
        ours, exact = model.latent(GRID[:, None]), exact_posterior(model, train)
        for region, where in regions.items():
            print(f"{name}, {region}: BNN {summary(ours, where)}; GP {summary(exact, where)}")
        print(f"{name}: {seconds:.0f} CPU seconds")
        rows = torch.cat([train.x, train.y], 1)
        draw_functions(panel, GRID, model.sample_posterior(GRID[:, None]), rows)
        for sign, label in ((1, "95% of the exact GP"), (-1, None)):
            edge = exact.mean + sign * 1.96 * exact.stddev
            panel.plot(GRID, edge, "--", color=ORANGE, linewidth=1, label=label)
        panel.set_title(name)
    legend = figure.axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(ROOT / "docs/images/functional_bnn.png")

"""Draw the spiral's vector field, and SSGE's error against its samples and eigenfunctions.

python -m benchmarks.score_figures
"""

import statistics
from collections.abc import Callable
from functools import partial

import torch
from matplotlib.figure import Figure

from benchmarks.processes import ROOT
from benchmarks.score_accuracy import Problem, usual
from datamodules import Banana, OneArmSpiral
from lit_pso.plots.score import draw_field
from lit_pso.score import SSGE, NuMethod

ESTIMATORS: dict[str, Callable] = {
    "usual SSGE": usual,
    "tuned SSGE": SSGE,
    "tuned nu-method": NuMethod,
}


def spiral_figure() -> Figure:
    """The true field and three estimates from 200 samples."""
    problem, axis = Problem(OneArmSpiral, seed=0, rows=200), torch.linspace(-30, 30, 24).double()
    points, figure = torch.cartesian_prod(axis, axis), Figure((13, 3.6), layout="constrained")
    fields = {"true score": problem.score(points)}
    for name, make in ESTIMATORS.items():
        estimator = make().fit(problem.samples)
        fields[f"{name}: error {problem.error(estimator(problem.queries)):.1f}"] = estimator(points)
    for panel, (title, scores) in zip(figure.subplots(1, 4), fields.items(), strict=True):
        draw_field(panel, points, scores, problem.samples)
        panel.set(title=title, xticks=[], yticks=[])
    return figure


def mean_error(make: Callable, rows: int) -> float:
    """An estimator's error on the banana, over four seeds."""
    return statistics.mean(Problem(Banana, seed, rows).error_of(make) for seed in range(4))


def error_figure() -> Figure:
    """The error on the banana against the number of samples, and of eigenfunctions."""
    figure = Figure((9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    sizes, counts = [100, 300, 1000, 10_000], [3, 6, 10, 15, 21, 28, 36, 55]
    for name in ("usual SSGE", "tuned SSGE"):
        left.loglog(sizes, [mean_error(ESTIMATORS[name], n) for n in sizes], "o-", label=name)
    for rows, colour in {100: "C2", 1000: "C3", 10_000: "C4"}.items():
        errors = [mean_error(partial(SSGE, 1.0, count, max_centres=256), rows) for count in counts]
        right.loglog(counts, errors, "o-", color=colour, label=f"{rows:,} samples")
    left.set(xlabel="samples", ylabel="squared error per dimension", ylim=(0.03, 40))
    right.set(xlabel="eigenfunctions, at a width of 1", xticks=counts, xticklabels=counts)
    right.tick_params(which="minor", bottom=False, labelbottom=False)
    for panel in (left, right):
        panel.legend(frameon=False)
    return figure


if __name__ == "__main__":
    spiral_figure().savefig(ROOT / "docs/images/score_spiral.png")
    error_figure().savefig(ROOT / "docs/images/score_error.png")

"""Gradients of entropy and mutual information from batches of 256, against their closed forms.

python -m benchmarks.score_gradients

With y = rho x + sqrt(1 - rho^2) e in d dimensions, the information's gradient is
rho d / (1 - rho^2). It stays so when sinh gives both sides heavy tails.
"""

import torch
from matplotlib.figure import Figure
from torch import Tensor

from benchmarks.processes import ROOT
from benchmarks.score_accuracy import usual
from lit_pso import pso
from lit_pso.nets import SmoothSurface
from lit_pso.score import ScoreEstimator, entropy_surrogate, mutual_information_surrogate

ROWS, BATCHES = 256, 16


def pairs(rho: Tensor | float, d: int) -> tuple[Tensor, Tensor]:
    """A batch of x and y for each rho."""
    x, noise = torch.randn(2, *torch.as_tensor(rho).shape[:1], ROWS, d)
    return x, rho * x + (1 - rho**2) ** 0.5 * noise


def by_scores(
    value: float, d: int, estimator: ScoreEstimator | None = None, heavy: bool = False
) -> Tensor:
    """Each batch's estimate of the information's gradient."""
    rho = torch.full((BATCHES, 1, 1), value, requires_grad=True)
    x, y = (side.sinh() if heavy else side for side in pairs(rho, d))
    return torch.autograd.grad(mutual_information_surrogate(x, y, estimator).sum(), rho)[0]


def by_critic(value: float, d: int) -> Tensor:
    """The same from the slope of a log-ratio, which PSO has first learnt from 1,000 batches."""
    critic = SmoothSurface(2 * d, width=64, depth=2)
    optimizer = torch.optim.Adam(critic.parameters(), 0.005, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
    for _ in range(1000):
        x, y = pairs(value, d)
        up, down = (critic(torch.cat([x, side], -1)) for side in (y, y.roll(1, 0)))
        optimizer.zero_grad()
        pso.force_loss(pso.Logistic(), up, down).backward()
        optimizer.step()
        schedule.step()
    rho = torch.full((BATCHES, 1, 1), value, requires_grad=True)
    return torch.autograd.grad(critic(torch.cat(pairs(rho, d), -1)).mean(1).sum(), rho)[0]


def entropy_ratio(d: int, estimator: ScoreEstimator | None) -> float:
    """The gradient of a Gaussian's entropy in its log-scale, over the true d."""
    log_scale = torch.zeros((), requires_grad=True)
    entropy = entropy_surrogate(log_scale.exp() * torch.randn(BATCHES, ROWS, d), estimator).mean()
    return float(torch.autograd.grad(entropy, log_scale)[0]) / d


def print_bias() -> None:
    """Print each estimate over the truth, with our default and with the usual SSGE."""
    for d in (1, 2, 5, 10, 20, 50, 100):
        cells = {"entropy": [entropy_ratio(d, estimator) for estimator in (None, usual())]}
        for rho, heavy in ((0.5, False), (0.9, False), (0.5, True)):
            cells[f"rho {rho}{', heavy' * heavy}"] = [
                float(by_scores(rho, d, estimator, heavy).mean()) * (1 - rho**2) / (rho * d)
                for estimator in (None, usual())
            ]
        print(f"d = {d}:", "; ".join(f"{k} {a:.2f} ({b:.2f})" for k, (a, b) in cells.items()))


def toy_figure() -> Figure:
    """The mean and spread of a batch's estimate, against rho."""
    figure = Figure((11, 3.4), layout="constrained")
    values, fine = [-0.9, -0.7, -0.4, 0.0, 0.4, 0.7, 0.9], torch.linspace(-0.91, 0.91, 200)
    for panel, d in zip(figure.subplots(1, 3), (5, 10, 20), strict=True):
        panel.plot(fine, fine * d / (1 - fine**2), color="0.3", label="truth")
        for label, estimate, style in (("MIGE", by_scores, "o"), ("PSO critic", by_critic, "x")):
            found = torch.stack([estimate(value, d).flatten() for value in values])
            panel.errorbar(values, found.mean(1), found.std(1), fmt=style, label=label)
        panel.set(title=f"d = {d}", xlabel="correlation")
    figure.axes[0].set_ylabel("gradient of the information")
    figure.axes[0].legend(frameon=False)
    return figure


if __name__ == "__main__":
    torch.manual_seed(0)
    print_bias()
    toy_figure().savefig(ROOT / "docs/images/score_mige_toy.png")

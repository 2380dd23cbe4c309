"""`conditional_density.yaml` as a posterior estimator, beside `sbi`'s spline flow.

Both get the same 10,000 simulations. At each of ten observations, a classifier tries to tell 6,000
of their draws from the true posterior's. The peer needs `pip install sbi`, and is left out without
it. Name problems to run only those.
"""

import importlib.util
import sys

import torch

from benchmarks.fitting import fit, tested
from benchmarks.sbi_peer import spline_flow
from benchmarks.sbi_problems import PROBLEMS, classifier_accuracy
from lit_pso.data import TensorData

SIMULATIONS, OBSERVATIONS, DRAWS = 10_000, 10, 6000


def contest(name: str) -> None:
    """Print the classifier's accuracy against each estimator, and our calibration."""
    problem = PROBLEMS[name]
    observed = problem.pairs(OBSERVATIONS, seed=1000)[1]
    reference, again = (
        torch.stack([problem.posterior(x, DRAWS) for x in observed]) for _ in range(2)
    )
    print(f"{name}: two reference samples {classifier_accuracy(reference, again).mean():.3f}")

    theta, x = problem.pairs(SIMULATIONS, seed=0)
    bounds = {f"x{i}": [-problem.reach, problem.reach] for i in range(problem.parameters)}
    model, seconds = fit(
        "conditional_density", data := TensorData(theta, given=x, bounds=bounds), 0
    )
    ours = classifier_accuracy(reference, model.sample(DRAWS, observed).float())
    print(f"  ours {ours.mean():.3f}, {seconds:.0f} s")
    print(" ", *(f"{key} {value:.3f}" for key, value in tested(model, data).items()), flush=True)
    if model.density.tilt.strength:
        model.density.tilt.strength.zero_()
        alone = classifier_accuracy(reference, model.sample(DRAWS, observed).float())
        print(f"  our down density alone {alone.mean():.3f}", flush=True)

    if importlib.util.find_spec("sbi"):
        draws, seconds = spline_flow(problem, *problem.pairs(SIMULATIONS, seed=0), observed, DRAWS)
        lead = (peer := classifier_accuracy(reference, draws)) - ours
        error = lead.std() / OBSERVATIONS**0.5
        print(f"  sbi {peer.mean():.3f}, {seconds:.0f} s, lead {lead.mean():+.3f} +- {error:.3f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for chosen in sys.argv[1:] or PROBLEMS:
        contest(chosen)

"""Bayesian optimisation of Hartmann-6, with our model and with BoTorch's `SingleTaskGP`.

python -m benchmarks.gp_botorch

Both start from 14 Sobol points and add 10 batches of 4 by qLogEI. The maximum is 3.322.
"""

import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from botorch.acquisition import qLogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.test_functions import Hartmann
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor

import lit_pso.botorch

OBJECTIVE: Any = Hartmann(negate=True)


def single_task(x: Tensor, y: Tensor) -> Any:
    """BoTorch's default model, fitted."""
    model = SingleTaskGP(x, y)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def proposed(model: Any, y: Tensor) -> Tensor:
    """The next four points."""
    gain = qLogExpectedImprovement(model, y.max(), SobolQMCNormalSampler(torch.Size([128])))
    options: dict[str, Any] = {"maxiter": 40}
    return torch.as_tensor(optimize_acqf(gain, OBJECTIVE.bounds, 4, 4, 256, options)[0])


def best_found(fit: Callable[[Tensor, Tensor], Any], seed: int) -> float:
    """The highest value of one run."""
    torch.manual_seed(seed)
    x = torch.quasirandom.SobolEngine(6, scramble=True, seed=seed).draw(14, dtype=torch.float64)
    for _ in range(10):
        y = OBJECTIVE(x)[:, None]
        x = torch.cat([x, proposed(fit(x, y), y)])
    return float(OBJECTIVE(x).max())


def from_many() -> None:
    """Three more batches after 20,000 random points, by conditioning on each."""
    y = OBJECTIVE(x := torch.rand(20_000, 6, dtype=torch.float64))[:, None]
    start, model = (
        time.process_time(),
        lit_pso.botorch.fit(x, y, inducing=[512, 512], hyper_steps=30),
    )
    print(f"20,000 points: best {y.max():.3f}")
    for _ in range(3):
        y = torch.cat([y, OBJECTIVE(new := proposed(model, y))[:, None]])
        model = model.condition_on_observations(new, y[-4:])
        print(f"  then {y.max():.3f}, after {time.process_time() - start:.0f} s", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # BoTorch's advice on its own optimiser.
    fits: dict[str, Any] = {"ours": lit_pso.botorch.fit, "SingleTaskGP": single_task}
    for name, fit in fits.items():
        start = time.process_time()
        found = [round(best_found(fit, seed), 2) for seed in range(5)]
        seconds = time.process_time() - start
        print(f"{name}: {sum(found) / 5:.2f} from {found}, {seconds:.0f} s", flush=True)
    from_many()

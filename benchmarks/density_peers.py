"""The peers of a PSO density: zuko's flows, a Gaussian mixture and a kernel density estimate.

Each takes scaled training and validation rows, a budget of CPU seconds and a setting, and gives its
log-density. The flows spend the budget; the others stop sooner once validation stops improving.
"""

import copy
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.mixture import GaussianMixture
from torch import Tensor

from lit_pso.core.optim import warmup_cosine
from lit_pso.pso.down.zuko_import import zuko

LogProb = Callable[[Tensor], Tensor]


def flow(
    kind: str, train: Tensor, val: Tensor, seconds: float, lr: float, decay: float, **shape: Any
) -> LogProb:
    """AdamW with our warm-up, cosine decay and clipping, keeping the best of 25 validations."""
    start = time.process_time()
    model = getattr(zuko.flows, kind)(train.shape[1], activation=torch.nn.SiLU, **shape)
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=decay, fused=True)
    scores, best = [-np.inf], copy.deepcopy(model)
    while (done := (time.process_time() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = lr * warmup_cosine(done)
        optimizer.zero_grad()
        (-model().log_prob(train[torch.randint(len(train), (256,))]).mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0, foreach=True)
        optimizer.step()
        if done > len(scores) / 25.2:
            with torch.no_grad():
                scores.append(float(model().log_prob(val).mean().nan_to_num(-np.inf)))
            best = copy.deepcopy(model) if scores[-1] == max(scores) else best
    return lambda x: best().log_prob(x).detach()


def mixture(train: Tensor, val: Tensor, seconds: float, ridge: float) -> LogProb:
    """scikit-learn's, of growing size until two sizes in a row are worse or the time is up."""
    start, fits, scores = time.process_time(), [], []
    for size in (2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192):
        fit = GaussianMixture(size, reg_covar=ridge, tol=3e-3, random_state=torch.initial_seed())
        with warnings.catch_warnings(action="ignore"):
            fits.append(fit.fit(train.double().numpy()))
        scores.append(fit.score(val.double().numpy()))
        if max(scores) not in scores[-2:] or time.process_time() - start > seconds:
            break
    return lambda x: torch.tensor(fits[np.argmax(scores)].score_samples(x.double().numpy()))


def kde(train: Tensor, val: Tensor, seconds: float) -> LogProb:
    """The exact Gaussian estimate, with the bandwidth that suits a thousand validation rows."""

    def log_prob(x: Tensor, width: float) -> Tensor:
        squares = (torch.cdist(rows, train).square() for rows in x.split(128))
        sums = torch.cat([(-s / (2 * width**2)).logsumexp(1) for s in squares])
        return sums - np.log(len(train)) - x.shape[1] * np.log(2 * np.pi * width**2) / 2

    widths = np.geomspace(0.1, 0.8, 10)
    return partial(log_prob, width=max(widths, key=lambda w: float(log_prob(val[:1000], w).mean())))


def _flows(kind: str) -> list[tuple[bool, Callable[..., LogProb]]]:
    small: dict[str, Any] = {"transforms": 3, "hidden_features": (64, 64)}
    large: dict[str, Any] = {"transforms": 5, "hidden_features": (96, 96)}
    return [
        (False, partial(flow, kind, lr=0.01, decay=0.5, **small)),
        (False, partial(flow, kind, lr=0.01, decay=0.03, **large)),
        (True, partial(flow, kind, lr=0.01, decay=0.03, **small)),
    ]


# Each peer's settings, and for each whether the rows are whitened first.
PEERS: dict[str, list[tuple[bool, Callable[..., LogProb]]]] = {
    "NSF": _flows("NSF"),
    "MAF": _flows("MAF"),
    "mixture": [(True, partial(mixture, ridge=ridge)) for ridge in (1e-6, 1e-2)],
    "KDE": [(False, kde), (True, kde)],
}

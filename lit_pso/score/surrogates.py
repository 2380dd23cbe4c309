"""Loss terms with the gradients of entropies, for distributions that can only be sampled.

Samples have shape (..., M, d) and must be reparameterised: differentiable functions of the
parameters. Each term has shape (...). Its value is zero, since only its gradient is estimated.
"""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from lit_pso.core.errors import UserError
from lit_pso.score.estimator import ScoreEstimator
from lit_pso.score.ssge import SSGE

_SAMPLES_PER_DIMENSION = 2


class FewSamplesWarning(UserWarning):
    """An entropy's gradient is much too small, since its samples are few beside their dimension."""


def entropy_surrogate(samples: Tensor, estimator: ScoreEstimator | None = None) -> Tensor:
    """Return a term with the gradient of H(q), which is -E[score(x) . grad x].

    Args:
        samples: Samples of q.
        estimator: It is fitted anew at each call. The default is an SSGE with fixed settings.

    Example:
        >>> log_std = torch.zeros((), requires_grad=True)
        >>> entropy_surrogate(log_std.exp() * torch.randn(200, 3)).backward()
        >>> log_std.grad.round()
        tensor(3.)
    """
    term = cross_entropy_surrogate(samples, samples, estimator)
    count, features = samples.shape[-2:]
    if count < _SAMPLES_PER_DIMENSION * features:
        warnings.warn(
            f"{count} samples are too few for the entropy of {features} dimensions. Its gradient "
            "is 0.6 of the true one with as many samples as dimensions, and a third with half as "
            f"many. Draw {4 * features} or more.",
            FewSamplesWarning,
            stacklevel=2,
        )
    return term


def cross_entropy_surrogate(
    samples: Tensor,
    other: Tensor | Callable[[Tensor], Tensor],
    estimator: ScoreEstimator | None = None,
) -> Tensor:
    """Return a term with the gradient of -E_q[log p] in the parameters of q.

    Args:
        samples: Samples of q.
        other: Samples of p, which get no gradient. Or, where it is known, the function log p.
        estimator: As in `entropy_surrogate`.
    """
    if callable(other):
        log_prob = other(samples)
        if log_prob.shape != samples.shape[:-1]:
            raise UserError(
                f"log p must give one number a sample, in shape {tuple(samples.shape[:-1])}, "
                f"not {tuple(log_prob.shape)}. Sum it over the last axis."
            )
        term = -log_prob.mean(-1)
        return term - term.detach()
    fixed = samples.detach()
    scores = (estimator or SSGE(width=1.0, eigenfunctions=0.999)).fit(other)(fixed)
    return -(scores * (samples - fixed)).sum(-1).mean(-1)


def kl_surrogate(
    samples: Tensor,
    other: Tensor | Callable[[Tensor], Tensor],
    estimator: ScoreEstimator | None = None,
) -> Tensor:
    """Return a term with the gradient of KL(q || p), given what `cross_entropy_surrogate` takes."""
    entropy = entropy_surrogate(samples, estimator)
    return cross_entropy_surrogate(samples, other, estimator) - entropy


def mutual_information_surrogate(
    x: Tensor, y: Tensor, estimator: ScoreEstimator | None = None
) -> Tensor:
    """Return a term with the gradient of I(x; y) = H(x) + H(y) - H(x, y) (Wen et al., 2020).

    Args:
        x: Samples of x. If they need no gradient, H(x) is not estimated.
        y: The samples of y that go with them, likewise.
        estimator: As in `entropy_surrogate`.
    """
    if x.ndim < 2 or x.shape[:-1] != y.shape[:-1]:
        raise UserError(
            f"x and y must be paired samples, of shapes (..., M, d) and (..., M, e), not "
            f"{tuple(x.shape)} and {tuple(y.shape)}."
        )
    joint = entropy_surrogate(torch.cat([x, y], -1), estimator)
    return sum(
        (entropy_surrogate(part, estimator) for part in (x, y) if part.requires_grad), -joint
    )

"""The score-matching loss, which ranks estimates of a score without knowing the true one."""

from collections.abc import Callable

import torch
from torch import Tensor

from lit_pso.core.errors import require_positive


def score_matching_loss(
    score: Callable[[Tensor], Tensor], x: Tensor, slices: int | None = None
) -> Tensor:
    """Return |s|^2 / 2 + div s at each of (..., d) samples (Hyvarinen, 2005).

    Its mean is half the mean squared error of s, less a constant that depends only on the true
    score. It is differentiable in the parameters of s.

    Args:
        score: The estimate s. It must treat each row apart.
        x: Samples that s was not fitted to.
        slices: Estimate div s as the mean of v' (grad s) v over this many vectors v of random
            signs (Song et al., 2019). None takes it exactly, in d backward passes.

    Example:
        >>> score_matching_loss(lambda x: -x, torch.tensor([[3.0, 1.0]]))
        tensor([3.])
    """
    require_positive(slices=slices)
    scores, backward = torch.func.vjp(score, x)[:2]
    if slices is None:
        axes = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
        vectors = (axis.expand_as(x) for axis in axes)
    else:
        vectors = (torch.randint_like(x, 2) * 2 - 1 for _ in range(slices))
    trace = sum((backward(v)[0] * v).sum(-1) for v in vectors)
    return scores.square().sum(-1) / 2 + trace / (slices or 1)

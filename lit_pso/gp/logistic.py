"""Logistic regression, the linear part of a classifier with many inputs."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

_RIDGES = 3000.0, 1000.0, 300.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.1

Labelled = tuple[Tensor, Tensor]


def linear_logits(weights: Tensor, x: Tensor) -> Tensor:
    """The (N, classes) logits, for (D + 1, classes) weights with the biases last."""
    return pad(x, (0, 1), value=1.0) @ weights.to(x)


@torch.enable_grad()
def fit_logistic(train: Labelled, val: Labelled, classes: int) -> Tensor:
    """The weights under the ridge that suits held-out rows best, from a path of fits."""
    x, labels = train[0].float(), train[1]
    weights, found = x.new_zeros(x.shape[1] + 1, classes).requires_grad_(), []
    for ridge in _RIDGES:
        optimizer = torch.optim.LBFGS(
            [weights], max_iter=40, history_size=10, line_search_fn="strong_wolfe"
        )

        def closure(ridge: float = ridge) -> Tensor:
            loss = cross_entropy(linear_logits(weights, x), labels)
            loss = loss + ridge * weights[:-1].square().sum() / (2 * len(x))
            (weights.grad,) = torch.autograd.grad(loss, weights)
            return loss.detach()

        optimizer.step(closure)
        best = weights.detach().clone()
        found.append((float(cross_entropy(linear_logits(best, val[0]), val[1])), best))
        if len(found) > 1 and found[-1][0] > found[-2][0]:
            break
    return min(found, key=lambda entry: entry[0])[1]

"""The kernel of each term of a loss, and the weights that would balance the terms."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from lit_pso.core.tensors import even_steps


def term_traces(
    terms: Mapping[str, Tensor], parameters: Iterable[Tensor], entries: int = 32
) -> dict[str, Tensor]:
    """Return the mean of |grad r|^2 over each term's entries r: its kernel's trace for each point.

    Args:
        terms: What each term of the loss squares, such as a PINN's interior and boundary residuals.
            Their graph is kept, for the training step.
        parameters: What the gradients are taken by.
        entries: How many evenly spaced entries of a term to look at. Each costs a backward pass.

    Example:
        >>> w = torch.ones((), requires_grad=True)
        >>> term_traces({"interior": w * torch.tensor([1.0, 3.0]), "boundary": w[None]}, [w])
        {'interior': tensor(5.), 'boundary': tensor(1.)}
    """
    trained = [p for p in parameters if p.requires_grad]

    def square(value: Tensor) -> Tensor:
        gradients = torch.autograd.grad(value, trained, retain_graph=True, materialize_grads=True)
        return torch.stack([g.to_dense().square().sum() for g in gradients]).sum()

    chosen = {n: r.flatten()[even_steps(r.numel(), entries, r.device)] for n, r in terms.items()}
    return {name: torch.stack([*map(square, values)]).mean() for name, values in chosen.items()}


def balancing_weights(traces: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the sum of the traces over each one (Wang, Yu and Perdikaris, 2022).

    With these weights on their mean squares, gradient descent reduces the terms about equally fast.

    Example:
        >>> balancing_weights({"interior": torch.tensor(3.0), "boundary": torch.tensor(1.0)})
        {'interior': tensor(1.3333), 'boundary': tensor(4.)}
    """
    return {name: sum(traces.values()) / trace for name, trace in traces.items()}

"""The general route: each sample's gradient in full, for any parameter."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.func import functional_call, jacrev, vmap

from lit_pso.core import nested
from lit_pso.core.errors import UserError
from lit_pso.ntk.layers import nearly_equal, widened
from lit_pso.ntk.outputs import Outputs


def independent_rows(net: Outputs, names: Sequence[str], x: Tensor, rows: slice) -> Tensor:
    """Return some rows of the Jacobian by the named parameters, with shape (n, C P)."""
    trainable = net.trainable()
    fixed = {name: p.detach() for name, p in trainable.items()}
    # Weights are tied here: functional_call's own tying fails to restore a module listed twice.
    name_of = {p: name for name, p in trainable.items()}
    slots = {
        slot: name_of[p]
        for path, module in net.named_modules()
        for slot, p in module.named_parameters(path, recurse=False, remove_duplicate=False)
        if p.requires_grad
    }

    def one_sample(chosen: dict[str, Tensor], row: Tensor) -> Tensor:
        weights = {slot: chosen.get(name, fixed[name]) for slot, name in slots.items()}
        return functional_call(net, weights, (row[None],), tie_weights=False)[0]

    def one_by_one() -> Tensor:
        parameters = [trainable[name] for name in names]
        return torch.stack([_gradients(net(row[None])[0], parameters) for row in x[rows]])

    if any(tensor.requires_grad for tensor in nested.tensors(net.at)):
        return one_by_one()  # The network may call autograd, which `torch.func` does not follow.
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            blocks = vmap(jacrev(one_sample), in_dims=(None, 0))(
                {n: fixed[n] for n in names}, x[rows]
            )
    except RuntimeError:
        # vmap refuses control flow on values, recurrent layers and many custom operations.
        return one_by_one()
    # Outputs outermost, as in _gradients: two chunks may have taken different paths.
    joined = torch.cat([block.reshape(*block.shape[:2], -1) for block in blocks.values()], dim=2)
    return widened(joined.flatten(1))


def coupled_rows(net: Outputs, names: Sequence[str], x: Tensor, rows: slice) -> Tensor:
    """Return the same rows for a network that has to see its whole batch at once."""
    trainable = net.trainable()
    parameters = [trainable[name] for name in names]
    return torch.stack([_gradients(values, parameters) for values in net(x)[rows]])


def mixes_samples(net: Outputs, x: Tensor) -> bool:
    """Tell whether a sample's gradient depends on its batch, as it does with batch statistics."""
    middle = len(x) // 2
    parameters = list(net.trainable().values())
    gradients = []
    for company in (x, x[middle].expand_as(x)):
        values = net(company)[middle]
        if not values.requires_grad:
            raise UserError(
                "The network's output depends on no trainable parameter, so it has no kernel. "
                "Unfreeze some, or take no_grad and detach out of its forward."
            )
        # Unequal weights, since probabilities sum to a constant.
        mixed = values.cumsum(0).sum(0, keepdim=True)
        gradients.append(_gradients(mixed, parameters))
    return not nearly_equal(*gradients)


def _gradients(values: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """Join the gradients of each of C values into one vector, with shape (C P,)."""
    each = (
        torch.autograd.grad(value, parameters, retain_graph=True, materialize_grads=True)
        for value in values
    )
    return widened(torch.cat([g.to_dense().flatten() for gradients in each for g in gradients]))

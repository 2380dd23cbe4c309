"""Embeddings that a network looks up once for its whole batch, as it does those of positions.

Their output's gradient is a sum over the points. Looked up for each point, they have a quick route.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from torch import Tensor, nn

from lit_pso.ntk.layers import Function, nearly_equal, record_calls


def shared_embeddings(net: Function, x: Tensor, layers: Mapping[str, nn.Module]) -> list[nn.Module]:
    """Return those whose indices do not grow with the batch, and that `for_each_point` may take."""
    embeddings = {name: layer for name, layer in layers.items() if isinstance(layer, nn.Embedding)}
    if not embeddings or len(x) < 2:
        return []
    (_, alone), (values, together) = (record_calls(net, x[:n], embeddings) for n in (1, 3))
    shared = [
        embeddings[name]
        for name, calls in together.items()
        if [ids.shape for ids, _ in calls] == [ids.shape for ids, _ in alone[name]]
    ]
    return [layer for layer in shared if _gives(for_each_point(net, [layer]), x[:3], values)]


def for_each_point(net: Function, embeddings: Sequence[nn.Module]) -> Function:
    """Return the network with these embeddings' indices repeated for each point."""

    def run(x: Tensor) -> Tensor:
        def repeat(layer: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
            (ids,) = (*args, *kwargs.values())
            row = ids.squeeze(0) if ids.ndim > 1 else ids
            return (row.expand(len(x), *row.shape),), {}

        with ExitStack() as hooks:
            for layer in embeddings:
                hooks.enter_context(layer.register_forward_pre_hook(repeat, with_kwargs=True))
            return net(x)

    return run


def _gives(net: Function, x: Tensor, expected: Tensor) -> bool:
    try:
        values = net(x)
    except Exception:  # The network relies on the shape that it asked for, in any way.
        return False
    return values.shape == expected.shape and nearly_equal(values, expected)

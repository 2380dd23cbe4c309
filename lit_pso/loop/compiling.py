"""A gradient step as one compiled graph.

`torch.compile` reads Python, and GPyTorch's lazy tensors and `torch.func` would break its graph
many times. So the step first runs once, with its backward pass, while the operators that it calls
are recorded. That record is what is compiled, and on a GPU captured as a CUDA graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lit_pso.core import nested
from lit_pso.core.errors import UserError
from lit_pso.core.precision import without_autocast
from lit_pso.core.private import record_operators
from lit_pso.core.seeding import seeded

Scalars = dict[str, Tensor | float]


class CompiledStep:
    """Calls a step's compiled graph, of which there is one for each shape of the inputs.

    Args:
        step: Gives the loss and the scalars to log, for the inputs and the index as a tensor.
        parameters: What the loss is differentiated by.
        model: Whose buffers the step may update.
    """

    def __init__(
        self,
        step: Callable[[Any, Any], tuple[Tensor, Scalars]],
        parameters: Sequence[Tensor],
        model: nn.Module,
    ) -> None:
        self._step, self._model = step, model
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._graphs: dict[tuple[torch.Size, ...], Callable[..., Any]] = {}

    def __call__(self, inputs: Any, index: int) -> tuple[Tensor, Scalars]:
        """The loss, whose backward pass hands over the graph's gradients, and the scalars."""
        tensors = [torch.full((), index, device=self._parameters[0].device)]
        tensors += [tensor.contiguous() for tensor in nested.tensors(inputs)]
        shapes = tuple(tensor.shape for tensor in tensors)
        torch.compiler.cudagraph_mark_step_begin()
        if shapes in self._graphs:
            loss, gradients, scalars = _run(self._graphs[shapes], tensors)
        else:
            try:
                self._graphs[shapes] = self._compile(inputs, tensors)
                loss, gradients, scalars = _run(self._graphs[shapes], tensors)
            except RuntimeError as error:
                raise UserError(
                    "The step cannot be compiled, so leave out --model.compile. It must read no "
                    "tensor's value in Python, and on a CPU it needs a C++ compiler. Torch says: "
                    + str(error).strip().partition("\n")[0][:300]
                ) from error
        return _Handover.apply(loss, gradients, *self._parameters), scalars

    def _compile(self, inputs: Any, tensors: list[Tensor]) -> Callable[..., Any]:
        def with_gradients(index: Tensor, *leaves: Tensor) -> Any:
            loss, scalars = self._step(nested.refilled(inputs, leaves), index)
            backward = without_autocast(torch.autograd.grad)
            return loss.detach(), backward(loss, self._parameters, allow_unused=True), scalars

        # Recording runs the step. That must leave no trace, or a resumed fit would differ.
        buffers = [(buffer, buffer.clone()) for buffer in self._model.buffers()]
        with seeded(device := tensors[0].device, "recording"):
            graph = _tidied(record_operators(with_gradients, tensors))
        for buffer, value in buffers:
            buffer.copy_(value)
        mode = "reduce-overhead" if device.type == "cuda" else None
        return torch.compile(graph, fullgraph=True, dynamic=False, mode=mode)


def _tidied(record: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """Drop what only autograd needed, and let the compiler lay tensors out in its own way."""
    aten = torch.ops.aten
    for node in record.graph.nodes:
        if node.target is aten.detach.default:
            node.replace_all_uses_with(node.args[0])
        elif node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    record.graph.eliminate_dead_code()
    record.recompile()
    return record


@torch.no_grad()
@without_autocast
def _run(graph: Callable[..., Any], tensors: list[Tensor]) -> Any:
    """The graph has its own backward pass and its own casts."""
    return graph(*tensors)


class _Handover(torch.autograd.Function):
    """A loss with known gradients. It copies both, since a CUDA graph reuses its outputs."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor | None], *_: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(g if g is None else scale * g for g in ctx.gradients)

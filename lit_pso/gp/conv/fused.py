"""The sums over patches in Kuf and in the prior variance, without the tensors that they sum.

An RBF kernel's exponent is one matrix product once the squared norms are appended to both sides.
In float32 on a GPU the sums run as the Triton kernels of `tiles`, once those have passed a check.
Everywhere else they run as `chunks`.
"""

import functools
import importlib.util
import os
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lit_pso.core.precision import full_precision
from lit_pso.core.seeding import generator
from lit_pso.gp.conv import chunks

_TOLERANCE = 1e-4  # Of the largest entry. One TF32 product in place of three would exceed it.


class CrossSums(torch.autograd.Function):
    """out[b, m] = sum over p of weights[p, m] 2^(left[b, p] . right[m]).

    Given a scalar in place of `right`, it is the function behind `self_sums`.
    """

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(left, right, weights)
        out: Tensor = _sums(left, right, weights)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needed = list(ctx.needs_input_grad)
        found = iter(_gradients(*ctx.saved_tensors, grad, needed))
        return tuple(next(found) if wanted else None for wanted in needed)


def self_sums(left: Tensor, scale: Tensor, weights: Tensor) -> Tensor:
    """out[b] = sum over p and q of weights[p, q] 2^(scale (u_p . u_q + h_p + h_q)).

    Each row of `left` is [u, h, 1], and `weights` is symmetric.
    """
    out: Tensor = CrossSums.apply(left, scale, _folded(weights))
    return out


def backend(left: Tensor) -> Any:
    """The module that sums over these patches: `tiles` or `chunks`."""
    has_device = left.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"
    if has_device and left.dtype == torch.float32 and left.numel():
        return _checked_backend(left.device, left.shape[2])
    return chunks


def _folded(weights: Tensor) -> Tensor:
    """Symmetric weights, with those above the diagonal's strips moved below them."""
    strip = torch.arange(len(weights), device=weights.device) // chunks.strip_height(len(weights))
    strip = strip.to(weights.dtype)
    return weights * (strip[:, None] - strip).sign_().add_(1)


# As operators, the loops stay whole in a compiled step.
@torch.library.custom_op("lit_pso::patch_sums", mutates_args=())
def _sums(left: Tensor, right: Tensor, weights: Tensor) -> Tensor:
    with torch.cuda.device_of(left):  # Triton launches on the current device.
        return _forward(backend(left), left, right, weights)


@torch.library.custom_op("lit_pso::patch_sums_backward", mutates_args=())
def _gradients(
    left: Tensor, right: Tensor, weights: Tensor, grad: Tensor, needed: list[bool]
) -> list[Tensor]:
    with torch.cuda.device_of(left):
        return _backward(backend(left), left, right, weights, grad, needed)


_sums.register_fake(lambda left, right, _: left.new_empty(left.shape[0], *right.shape[:1]))
_gradients.register_fake(
    lambda *args: [t.new_empty(t.shape) for t, n in zip(args[:3], args[4], strict=True) if n]
)


def _forward(module: Any, left: Tensor, right: Tensor, weights: Tensor) -> Tensor:
    return (module.cross_sums if right.ndim else module.self_sums)(left, right, weights)


def _backward(module: Any, left: Tensor, right: Tensor, *rest: Any) -> list[Tensor]:
    found = (module.cross_gradients if right.ndim else module.self_gradients)(left, right, *rest)
    return [gradient for gradient, wanted in zip(found, rest[-1], strict=True) if wanted]


@functools.cache
def _checked_backend(device: torch.device, width: int) -> Any:
    if importlib.util.find_spec("triton") is None:
        return chunks
    try:
        from lit_pso.gp.conv import tiles

        if width > tiles.MAX_WIDTH:
            return chunks
        _compare_with_chunks(tiles, device, width)
    except Exception as error:  # A compiler, a driver or a card can each fail in its own way.
        reason = str(error).strip().partition("\n")[0]
        warnings.warn(
            f"The Triton kernels failed their check on {device}, so the convolutional kernel runs "
            f"in plain torch, which is slower. {type(error).__name__}: {reason}",
            stacklevel=2,
        )
        return chunks
    return tiles


@full_precision
def _compare_with_chunks(module: Any, device: torch.device, width: int) -> None:
    def random(*shape: int) -> Tensor:
        return torch.randn(
            shape, generator=generator(*shape), dtype=torch.float32, device="cpu"
        ).to(device)

    left = random(2, 70, width) / width**0.5
    for right, weights, grad in (
        (random(67, width), random(70, 67), random(2, 67)),
        (random().exp(), _folded(random(70, 70)), random(2)),
    ):
        terms, needed = (left, right, weights), [True] * 3
        ours, plain = (
            [_forward(m, *terms), *_backward(m, *terms, grad, needed)] for m in (module, chunks)
        )
        for found, expected in zip(ours, plain, strict=True):
            error = float((found - expected).abs().max() / expected.abs().max())
            if not error < _TOLERANCE:
                raise ArithmeticError(f"a result is off by {error:.1e} of its size")

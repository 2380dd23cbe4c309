"""Triton kernels for the sums in `fused`. Each tile of powers lives in registers alone.

    out[b, m] = sum over p of weights[p, m] 2^(left[b, p] . right[b, m])

This is attention without a softmax, so the design is FlashAttention's (Dao et al., 2022): the
backward kernels compute each tile again. None uses an atomic sum, so results repeat exactly.

Where `strip` is below the number of columns, row p has no terms past the end of its own strip, and
tiles beyond that are skipped. `right` is one matrix for all images if its `stride` is 0.
"""

# ruff: noqa: ANN001, ANN201, ANN202
# mypy: disable-error-code="no-untyped-def"

import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from lit_pso.gp.conv.chunks import mirrored, strip_height

MAX_WIDTH = 256  # Longer rows do not fit in shared memory.
# The exponent is a difference of large terms, for which one TF32 product has too few digits.
PRECISION = "tf32x3"
_LN2 = math.log(2)


@triton.jit
def _load(matrix, rows, height, columns, width):
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    return tl.load(matrix + rows[:, None] * width + columns[None, :], inside, 0.0)


@triton.jit
def _store(matrix, rows, height, columns, width, tile):
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    tl.store(matrix + rows[:, None] * width + columns[None, :], tile, inside)


@triton.jit
def sums_kernel(
    left, right, weights, out, P, M, D, stride, strip,
    TILE: tl.constexpr, WIDTH: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """One image and one tile of points, over all patches."""
    b, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE
    m, d = first + tl.arange(0, TILE), tl.arange(0, WIDTH)
    points = tl.trans(_load(right + b * stride, m, M, d, D))
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(first // strip * strip // TILE * TILE, P, TILE):
        p = start + tl.arange(0, TILE)
        exponents = tl.dot(_load(left + b * P * D, p, P, d, D), points, input_precision=DOT)
        total += _load(weights, p, P, m, M) * tl.exp2(exponents)
    tl.store(out + b * M + m, tl.sum(total, 0), m < M)


@triton.jit
def left_kernel(
    left, right, weights, grad, d_left, P, M, D, stride,
    TILE: tl.constexpr, WIDTH: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """One image and one tile of patches, over all points: G right, without its factor ln 2."""
    b = tl.program_id(0).to(tl.int64)
    p, d = tl.program_id(1) * TILE + tl.arange(0, TILE), tl.arange(0, WIDTH)
    patches = _load(left + b * P * D, p, P, d, D)
    total = tl.zeros((TILE, WIDTH), tl.float32)
    for start in range(0, M, TILE):
        m = start + tl.arange(0, TILE)
        points = _load(right + b * stride, m, M, d, D)
        powers = tl.exp2(tl.dot(patches, tl.trans(points), input_precision=DOT))
        g = powers * _load(weights, p, P, m, M) * tl.load(grad + b * M + m, m < M, 0.0)[None, :]
        total += tl.dot(g, points, input_precision=DOT)
    _store(d_left + b * P * D, p, P, d, D, total)


@triton.jit
def shared_kernel(
    left, right, weights, grad, d_weights, d_right, B, P, M, D, stride, strip,
    TILE: tl.constexpr, WIDTH: tl.constexpr, DOT: tl.constexpr, OWN_RIGHT: tl.constexpr,
):  # fmt: skip
    """One tile of patches and points, over all images: the gradients of what the images share.

    `d_right` gets this tile of patches' part of G' left, without its factor ln 2. Where each image
    has its `OWN_RIGHT`, it gets G times the exponents, for the gradient of their scale.
    """
    row, first = tl.program_id(0), tl.program_id(1) * TILE
    p, m, d = row * TILE + tl.arange(0, TILE), first + tl.arange(0, TILE), tl.arange(0, WIDTH)
    if first < ((row * TILE + TILE - 1) // strip + 1) * strip:
        factors, points = _load(weights, p, P, m, M), _load(right, m, M, d, D)
        by_weight, by_scale = tl.zeros((TILE, TILE), tl.float32), tl.zeros((TILE, TILE), tl.float32)
        by_point = tl.zeros((TILE, WIDTH), tl.float32)
        for _ in range(B):
            patches = _load(left, p, P, d, D)
            if OWN_RIGHT:
                points = _load(right, m, M, d, D)
            exponents = tl.dot(patches, tl.trans(points), input_precision=DOT)
            g = tl.exp2(exponents) * tl.load(grad + m, m < M, 0.0)[None, :]
            by_weight += g
            if OWN_RIGHT:
                by_scale += g * exponents
            else:
                by_point += tl.dot(tl.trans(g * factors), patches, input_precision=DOT)
            left, right, grad = left + P * D, right + stride, grad + M
        used = m[None, :] < (p[:, None] // strip + 1) * strip
        _store(d_weights, p, P, m, M, tl.where(used, by_weight, 0.0))
        if OWN_RIGHT:
            _store(d_right, p, P, m, M, by_scale * factors)
        else:
            _store(d_right + row.to(tl.int64) * M * D, m, M, d, D, by_point)


def settings(width: int) -> dict[str, Any]:
    """The kernels' constants and launch options, for rows of so many numbers."""
    padded = max(16, triton.next_power_of_2(width))
    tile = 64 if padded <= 64 else 32 if padded <= 128 else 16
    return {"TILE": tile, "WIDTH": padded, "DOT": PRECISION, "num_warps": 4, "num_stages": 2}


def cross_sums(left: Tensor, right: Tensor, weights: Tensor) -> Tensor:
    """As in `chunks`."""
    return _sums(left, right, weights)


def cross_gradients(
    left: Tensor, right: Tensor, weights: Tensor, grad: Tensor, needed: Sequence[bool]
) -> list[Tensor | None]:
    """As in `chunks`."""
    d_left = _left_gradient(left, right, weights, grad) if needed[0] else None
    shared = _shared_gradients(left, right, weights, grad) if any(needed[1:]) else (None, None)
    return [d_left, *shared]


def self_sums(left: Tensor, scale: Tensor, weights: Tensor) -> Tensor:
    """As in `chunks`."""
    return _sums(left, scale * mirrored(left), weights, strip_height(len(weights))).sum(1)


def self_gradients(
    left: Tensor, scale: Tensor, weights: Tensor, grad: Tensor, needed: Sequence[bool]
) -> list[Tensor | None]:
    """As in `chunks`. A patch is both a row and a column, of exponents that are symmetric."""
    right, grad = scale * mirrored(left), grad[:, None].expand(left.shape[:2])
    d_left = _left_gradient(left, right, weights + weights.T, grad) if needed[0] else None
    by_log, d_weights = _shared_gradients(left, right, weights, grad, strip_height(len(weights)))
    return [d_left, by_log / scale, d_weights]


def _sums(left: Tensor, right: Tensor, weights: Tensor, strip: int | None = None) -> Tensor:
    """The (B, M) sums, for a `right` of shape (M, D) or (B, M, D)."""
    sizes, options = _sizes(left, right), settings(left.shape[2])
    out = left.new_empty(len(left), sizes[1])
    grid = len(left), triton.cdiv(sizes[1], options["TILE"])
    sums_kernel[grid](
        *_dense(left, right, weights), out, *sizes, strip or max(sizes[:2]), **options
    )
    return out


def _left_gradient(left: Tensor, right: Tensor, weights: Tensor, grad: Tensor) -> Tensor:
    """The gradient by `left`, given that by the (B, M) sums."""
    d_left, options = left.new_empty(left.shape), settings(left.shape[2])
    grid = len(left), triton.cdiv(left.shape[1], options["TILE"])
    left_kernel[grid](*_dense(left, right, weights, grad), d_left, *_sizes(left, right), **options)
    return d_left.mul_(_LN2)


def _shared_gradients(
    left: Tensor, right: Tensor, weights: Tensor, grad: Tensor, strip: int | None = None
) -> tuple[Tensor, Tensor]:
    """Those by an (M, D) `right`, or by the log of a (B, M, D) one's scale, and by `weights`."""
    sizes, options, own = _sizes(left, right), settings(left.shape[2]), right.ndim == 3
    grid = tuple(triton.cdiv(length, options["TILE"]) for length in weights.shape)
    d_weights = left.new_zeros(weights.shape)
    parts = left.new_zeros(weights.shape if own else (grid[0], *right.shape))
    arguments = *_dense(left, right, weights, grad), d_weights, parts, len(left), *sizes
    shared_kernel[grid](*arguments, strip or max(sizes[:2]), OWN_RIGHT=own, **options)
    return _LN2 * (parts.sum() if own else parts.sum(0)), d_weights


def _sizes(left: Tensor, right: Tensor) -> tuple[int, int, int, int]:
    """P, M, D, and the step from one image's `right` to the next."""
    points, width = right.shape[-2:]
    return left.shape[1], points, width, points * width if right.ndim == 3 else 0


def _dense(*tensors: Tensor) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors]

"""Triton kernels for the sums in `fused`. Each tile of powers lives in registers alone.

    out[b, m] = sum over p of weights[p, m] 2^(left[b, p] . right[b, m])

This is attention without a softmax, so the design is FlashAttention's (Dao et al., 2022): the
backward kernels compute each tile again. None uses an atomic sum, so results repeat exactly.

Where `strip` is below the number of columns, row p has no terms past the end of its own strip, and
tiles beyond that are skipped. `right` is one matrix for all images if its `stride` is 0.

No kernel holds whole rows, which would spill out of the registers. Exponents are summed over `STEP`
columns at a time, and a program gives `WIDTH` columns of a gradient. So one binary serves all
shapes, and the one that is checked on first use is the one that runs.
"""

# ruff: noqa: ANN001, ANN201, ANN202
# mypy: disable-error-code="no-untyped-def"

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from lit_pso.gp.conv.chunks import mirrored, strip_height

# A tile of powers is TILE x STEP, which gives each of the four warps the 16 rows of one product.
TILE, STEP, WIDTH = tl.constexpr(64), tl.constexpr(16), tl.constexpr(64)
OPTIONS = {"num_warps": 4, "num_stages": 2}
MAX_WIDTH = 256  # Every WIDTH columns of a gradient cost all the exponents again.
# The exponent is a difference of large terms, for which one TF32 product has too few digits.
DOT = tl.constexpr("tf32x3")
_LN2 = math.log(2)

_kernel = triton.jit(do_not_specialize=["B", "P", "M", "D", "stride", "strip"])


@triton.jit
def _load(matrix, rows, height, columns, width):
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    return tl.load(matrix + rows[:, None] * width + columns[None, :], inside, 0.0)


@triton.jit
def _store(matrix, rows, height, columns, width, tile):
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    tl.store(matrix + rows[:, None] * width + columns[None, :], tile, inside)


@triton.jit
def _exponents(first, i, height, second, j, length, D):
    """The products of a tile of rows i of one matrix with a step of rows j of another."""
    total = tl.zeros((TILE, STEP), tl.float32)
    for start in range(0, D, STEP):
        d = start + tl.arange(0, STEP)
        rows, others = _load(first, i, height, d, D), _load(second, j, length, d, D)
        total = tl.dot(rows, tl.trans(others), total, input_precision=DOT)
    return total


@_kernel
def sums_kernel(left, right, weights, out, P, M, D, stride, strip):
    """One image and one tile of points, over all patches."""
    b, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE
    m, left, right = first + tl.arange(0, TILE), left + b * P * D, right + b * stride
    total = tl.zeros((TILE, STEP), tl.float32)
    for start in range(first // strip * strip // STEP * STEP, P, STEP):
        p = start + tl.arange(0, STEP)
        powers = tl.exp2(_exponents(right, m, M, left, p, P, D))
        total += tl.trans(_load(weights, p, P, m, M)) * powers
    tl.store(out + b * M + m, tl.sum(total, 1), m < M)


@_kernel
def left_kernel(left, right, weights, grad, d_left, P, M, D, stride):
    """One image and one tile of patches, over all points: G right, without its factor ln 2."""
    b = tl.program_id(0).to(tl.int64)
    p = tl.program_id(1) * TILE + tl.arange(0, TILE)
    d = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)
    left, right = left + b * P * D, right + b * stride
    total = tl.zeros((TILE, WIDTH), tl.float32)
    for start in range(0, M, STEP):
        m = start + tl.arange(0, STEP)
        powers = tl.exp2(_exponents(left, p, P, right, m, M, D))
        g = powers * _load(weights, p, P, m, M) * tl.load(grad + b * M + m, m < M, 0.0)[None, :]
        total += tl.dot(g, _load(right, m, M, d, D), input_precision=DOT)
    _store(d_left + b * P * D, p, P, d, D, total)


@_kernel
def shared_kernel(
    left,
    right,
    weights,
    grad,
    d_weights,
    d_right,
    B,
    P,
    M,
    D,
    stride,
    strip,
    OWN_RIGHT: tl.constexpr,
):
    """One tile of points and a step of patches, over all images: the gradients of what they share.

    `d_right` gets these patches' part of G' left, without its factor ln 2. Where each image has its
    `OWN_RIGHT`, it gets G times the exponents, for the gradient of their scale.
    """
    row, first = tl.program_id(0), tl.program_id(1) * TILE
    p, m = row * STEP + tl.arange(0, STEP), first + tl.arange(0, TILE)
    d = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)
    if first < ((row * STEP + STEP - 1) // strip + 1) * strip:
        factors = tl.trans(_load(weights, p, P, m, M))
        by_weight, by_scale = tl.zeros((TILE, STEP), tl.float32), tl.zeros((TILE, STEP), tl.float32)
        by_point = tl.zeros((TILE, WIDTH), tl.float32)
        for _ in range(B):
            exponents = _exponents(right, m, M, left, p, P, D)
            g = tl.exp2(exponents) * tl.load(grad + m, m < M, 0.0)[:, None]
            by_weight += g
            if OWN_RIGHT:
                by_scale += g * exponents
            else:
                by_point += tl.dot(g * factors, _load(left, p, P, d, D), input_precision=DOT)
            left, right, grad = left + P * D, right + stride, grad + M
        if tl.program_id(2) == 0:
            used = m[None, :] < (p[:, None] // strip + 1) * strip
            _store(d_weights, p, P, m, M, tl.where(used, tl.trans(by_weight), 0.0))
        if OWN_RIGHT:
            _store(d_right, p, P, m, M, tl.trans(by_scale * factors))
        else:
            _store(d_right + row.to(tl.int64) * M * D, m, M, d, D, by_point)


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
    patches, points, *_ = sizes = _sizes(left, right)
    out, grid = left.new_empty(len(left), points), (len(left), _count(points, TILE))
    arguments = *_dense(left, right, weights), out, *sizes, strip or max(patches, points)
    sums_kernel[grid](*arguments, **OPTIONS)
    return out


def _left_gradient(left: Tensor, right: Tensor, weights: Tensor, grad: Tensor) -> Tensor:
    """The gradient by `left`, given that by the (B, M) sums."""
    d_left, (images, patches, width) = left.new_empty(left.shape), left.shape
    grid = images, _count(patches, TILE), _count(width, WIDTH)
    left_kernel[grid](*_dense(left, right, weights, grad), d_left, *_sizes(left, right), **OPTIONS)
    return d_left.mul_(_LN2)


def _shared_gradients(
    left: Tensor, right: Tensor, weights: Tensor, grad: Tensor, strip: int | None = None
) -> tuple[Tensor, Tensor]:
    """Those by an (M, D) `right`, or by the log of a (B, M, D) one's scale, and by `weights`."""
    patches, points, width, _ = sizes = _sizes(left, right)
    own, d_weights = right.ndim == 3, left.new_zeros(weights.shape)
    grid = _count(patches, STEP), _count(points, TILE), 1 if own else _count(width, WIDTH)
    parts = left.new_zeros(weights.shape if own else (grid[0], *right.shape))
    arguments = *_dense(left, right, weights, grad), d_weights, parts, len(left), *sizes
    shared_kernel[grid](*arguments, strip or max(patches, points), OWN_RIGHT=own, **OPTIONS)
    return _LN2 * (parts.sum() if own else parts.sum(0)), d_weights


def _count(length: int, block: tl.constexpr) -> int:
    """How many blocks cover a length."""
    return math.ceil(length / int(block.value))


def _sizes(left: Tensor, right: Tensor) -> tuple[int, int, int, int]:
    """P, M, D, and the step from one image's `right` to the next."""
    points, width = right.shape[-2:]
    return left.shape[1], points, width, points * width if right.ndim == 3 else 0


def _dense(*tensors: Tensor) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors]

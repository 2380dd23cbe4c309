"""The Triton kernels: on a GPU where there is one, and otherwise under Triton's interpreter."""

import os
import subprocess
import sys
import warnings

import pytest
import torch
from torch.testing import assert_close

from lit_pso.gp.conv import chunks, fused

triton = pytest.importorskip("triton")

SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}  # What a block may have on an A100 and an H100.


def plain(left, right, weights):
    if right.ndim:
        return (weights * (left @ right.T).exp2()).sum(1)
    u, h = left[..., :-2], left[..., -2:-1]
    return (weights * (right * (u @ u.mT + h + h.mT)).exp2()).sum((1, 2))


def compare_with_the_formula(device):
    for images, patches, points, width in [(3, 131, 70, 19), (2, 37, 45, 78), (1, 5, 1, 253)]:
        u = torch.randn(images, patches, width - 1, device=device) / width**0.5
        left = torch.cat([u, torch.ones_like(u[..., :1])], -1)
        assert fused.backend(left) is not chunks
        square = torch.randn(patches, patches, device=device)
        for function, terms in (
            (fused.CrossSums.apply, (u.new_empty(points, width), u.new_empty(patches, points))),
            (fused.self_sums, (u.new_tensor(1.3), square)),
        ):
            terms = [t.normal_() if function is not fused.self_sums else t for t in terms]
            results, probe = [], None
            for compute, dtype in ((function, torch.float32), (plain, torch.float64)):
                u_, right, weights = leaves = [
                    t.detach().to(dtype).requires_grad_() for t in (u, *terms)
                ]
                weights = weights if right.ndim else weights + weights.T
                out = compute(torch.cat([u_, left[..., -1:]], -1), right, weights)
                probe = torch.randn_like(out) if probe is None else probe.double()
                results.append([out, *torch.autograd.grad(out, leaves, probe)])
            for found, expected in zip(*results, strict=True):
                slack = 2e-5 * float(expected.detach().abs().max())
                assert_close(found.double(), expected, atol=slack, rtol=0)


def spoil_a_kernel(device):
    from lit_pso.gp.conv import tiles

    left, right, weights = (torch.randn(s, device=device) for s in [(2, 9, 4), (3, 4), (9, 3)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "_LN2", 0.69)
        with pytest.warns(UserWarning, match="failed their check.*off by"):
            out = fused.CrossSums.apply(left, right, weights)
    assert fused.backend(left) is chunks
    assert_close(out, plain(left, right, weights))


def test_they_match_the_formula_and_a_wrong_one_falls_back(pytestconfig):
    if pytestconfig.getoption("accelerator") == "cuda":
        compare_with_the_formula("cuda")
        spoil_a_kernel("cuda")
    else:  # Triton reads this variable when it is imported.
        subprocess.run(
            [sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
        )


@pytest.mark.parametrize(("card", "width"), [(80, 256), (90, 78)])
def test_they_compile_for_a_card_within_its_shared_memory(card, width):
    from triton.backends.compiler import GPUTarget

    from lit_pso.gp.conv import tiles

    settings = tiles.settings(width)
    options = {name: settings.pop(name) for name in ("num_warps", "num_stages")}
    for kernel, own in [
        (tiles.sums_kernel, {}),
        (tiles.left_kernel, {}),
        (tiles.shared_kernel, {"OWN_RIGHT": False}),
        (tiles.shared_kernel, {"OWN_RIGHT": True}),
    ]:
        constants, sizes = settings | own, {"B", "P", "M", "D", "stride", "strip"}
        signature = {
            name: "constexpr" if name in constants else "i32" if name in sizes else "*fp32"
            for name in kernel.arg_names
        }
        source = triton.compiler.ASTSource(kernel, signature, constants)
        compiled = triton.compile(source, GPUTarget("cuda", card, 32), options)
        assert compiled.asm["cubin"]
        assert 0 < compiled.metadata.shared <= SHARED_MEMORY[card]


def test_without_triton_the_chunks_run_and_nothing_warns(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(fused.importlib.util, "find_spec", lambda name: None)
    assert fused.backend(torch.ones(1, 2, 7)) is chunks


if __name__ == "__main__":
    torch.manual_seed(0)
    warnings.filterwarnings("error", "The Triton kernels")
    compare_with_the_formula("cpu")
    spoil_a_kernel("cpu")

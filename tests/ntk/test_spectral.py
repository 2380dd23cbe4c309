import math

import numpy as np
import pytest
import torch

from lit_pso.core.spectral import lanczos, nystrom, top_eigenpairs

SIZE = 400
SPECTRA = {
    "steep": 0.6 ** torch.arange(SIZE, dtype=torch.float64),
    "flat": torch.linspace(2, 1, SIZE, dtype=torch.float64),
    "repeated": torch.tensor([3.0] * 5 + [1.0] * (SIZE - 5), dtype=torch.float64),
    "rank three": torch.tensor([3.0, 2.0, 1.0] + [0.0] * (SIZE - 3), dtype=torch.float64),
    "zero": torch.zeros(SIZE, dtype=torch.float64),
}


def with_spectrum(values):
    generator = torch.Generator().manual_seed(1)
    noise = torch.randn(len(values), len(values), generator=generator, dtype=values.dtype)
    rotation = torch.linalg.qr(noise).Q
    return rotation * values @ rotation.T


@pytest.mark.parametrize(("dtype", "atol"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
@pytest.mark.parametrize("name", SPECTRA)
def test_top_pairs_match_a_planted_spectrum(name, dtype, atol):
    matrix = with_spectrum(SPECTRA[name]).to(dtype)
    values, vectors = top_eigenpairs(matrix, k=8)
    close = {"atol": atol, "rtol": 0}
    torch.testing.assert_close(values, SPECTRA[name][:8].to(dtype), **close)
    torch.testing.assert_close(matrix @ vectors, vectors * values, **close)
    torch.testing.assert_close(vectors.T @ vectors, torch.eye(8, dtype=dtype), **close)


@pytest.mark.parametrize(("size", "k", "block"), [(1, 1, 4), (7, 7, 3), (7, 20, 2), (90, 10, 1)])
def test_lanczos_takes_any_block_and_leaves_the_random_state(size, k, block):
    spectrum = SPECTRA["steep"][:size]
    matrix, state = with_spectrum(spectrum), torch.get_rng_state()
    pairs = lanczos(matrix.matmul, size, k, like=matrix, block=block)
    torch.testing.assert_close(pairs.values, spectrum[:k])
    assert torch.equal(state, torch.get_rng_state())


def test_nystrom_recovers_the_eigenfunctions_of_brownian_motion():
    # min(s, t) on [0, 1] has eigenfunctions sqrt(2) sin(w t), eigenvalues w^-2, w = (i + 1/2) pi.
    x = (torch.arange(500, dtype=torch.float64) + 0.5) / 500
    queries = torch.from_numpy(np.random.default_rng(0).uniform(size=50))
    frequencies = (torch.arange(4, dtype=torch.float64) + 0.5) * math.pi
    pairs = top_eigenpairs(torch.minimum(x[:, None], x), k=4)
    found = nystrom(torch.minimum(queries[:, None], x), pairs) * pairs.vectors[0].sign()
    expected = math.sqrt(2) * torch.sin(queries[:, None] * frequencies)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(pairs.values / 500, frequencies**-2, atol=0, rtol=1e-3)

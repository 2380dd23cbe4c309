"""The simulated GPU refuses what CUDA refuses. Otherwise the tests beside these prove nothing."""

import pytest
import torch
from torch.testing import assert_close


def test_it_refuses_to_mix_devices():
    here, there, host = (torch.ones(2, device=device) for device in ("sim:0", "sim:1", "cpu"))
    for mistake in (
        lambda: here + host,
        lambda: here + there,
        lambda: torch.cat([host, here]),
        lambda: host[here.long()],
        lambda: here.normal_(generator=torch.Generator()),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            mistake()
    with pytest.raises(TypeError, match="cpu"):
        here.numpy()
    assert_close(here[host.long()] + host.sum(), torch.full((2,), 3.0, device="sim:0"))


def test_a_seed_gives_other_numbers_than_on_the_cpu():
    torch.manual_seed(1)
    assert not torch.equal(torch.rand(3), torch.rand(3, device="sim").cpu())


def test_autocast_follows_the_lists_of_cuda():
    x = torch.ones(2, 2, device="sim")
    with torch.autocast("sim", torch.bfloat16):
        dtypes = [t.dtype for t in (x @ x, (x @ x).exp(), (x @ x).sum(), x.double() @ x.double())]
    assert dtypes == [torch.bfloat16, torch.float32, torch.float32, torch.float64]

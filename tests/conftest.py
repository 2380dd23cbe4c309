import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

from lit_pso.cli import main
from lit_pso.training import quiet_lightning

ROOT = Path(__file__).parents[1]

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seeded_and_quiet():
    torch.manual_seed(0)
    with quiet_lightning():
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets. A test that asks for it is skipped where there is none."""
    if not os.environ.get("LIT_PSO_DATA"):
        pytest.skip("LIT_PSO_DATA is not set")
    return Path(os.environ["LIT_PSO_DATA"])


@pytest.fixture(scope="session")
def cli():
    """Run a command in this process."""
    return lambda *args: main([str(arg) for arg in args])


@pytest.fixture
def cli_error(cli, capsys):
    """Run a command that must fail as a user's mistake does, and give its message."""

    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            cli(*args)
        message = capsys.readouterr().err.partition("error: ")[2]
        assert stop.value.code == 2
        assert 1 <= len(message.splitlines()) <= 10
        return message

    return run


@pytest.fixture(scope="session")
def start_cli():
    """Start `train.py` as a process of its own, as several devices and signals need."""

    def start(*args):
        command = [sys.executable, ROOT / "train.py", *map(str, args)]
        env = os.environ | {"OMP_NUM_THREADS": "1"}
        if sys.platform == "linux":
            env["GLOO_SOCKET_IFNAME"] = "lo"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, env=env, text=True, **pipes)

    return start


@pytest.fixture(scope="session")
def cifar_root(tmp_path_factory):
    """A folder in CIFAR-10's binary layout, with 20 random images to a file."""
    root, rng = tmp_path_factory.mktemp("cifar"), np.random.default_rng(0)
    (root / "cifar-10-batches-bin").mkdir()
    for name in [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]:
        records = rng.integers(0, 256, (20, 3073), np.uint8)
        records[:, 0] = np.arange(20) % 10
        records.tofile(root / f"cifar-10-batches-bin/{name}.bin")
    return root

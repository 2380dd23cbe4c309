"""The command line's threads sleep while they wait. A user's own process keeps its settings."""

import os
import subprocess
import sys

import pytest

from tests.shipped import ROOT

PROGRAM = """
import os, sys
from lit_pso.cli import main
try:
    main({args})
finally:
    print(os.environ.get("OMP_WAIT_POLICY"), "torch" in sys.modules)
"""


@pytest.mark.parametrize(
    ("args", "chosen", "policy"),
    [(None, None, "PASSIVE"), (None, "ACTIVE", "ACTIVE"), (["--help"], None, "None")],
    ids=["command line", "the user's choice", "called by a program"],
)
def test_the_wait_policy_is_set_before_torch_loads(args, chosen, policy, monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    env = os.environ | ({"OMP_WAIT_POLICY": chosen} if chosen else {})
    command = [sys.executable, "-c", PROGRAM.format(args=args), "--help"]
    output = subprocess.check_output(command, cwd=ROOT, env=env, text=True)
    assert output.splitlines()[-1] == f"{policy} False"

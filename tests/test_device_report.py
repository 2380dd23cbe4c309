"""The table of `make gpu`, run small."""

import re

import pytest
import torch

from benchmarks import device_report, step_times
from lit_pso import modules


def test_it_times_every_model_that_takes_gradient_steps():
    timed = {getattr(f.model, "func", f.model) for f in step_times.FAMILIES.values()}
    every = {
        cls for cls in map(vars(modules).get, modules.__all__) if hasattr(cls, "training_step")
    }
    stepless = {modules.BaseModule, modules.ConvGP, modules.KernelScore}
    users_own = {modules.BackboneGPClassification, modules.BackboneGPRegression}
    assert every - timed == stepless | users_own | {modules.Anomaly}  # Its steps are a density's.


def test_it_prints_one_table(capsys):
    flags = ["--accelerator", "cpu", "--batch", "2", "--families", "ratio", "regression"]
    with torch.compiler.set_stance(force_backend="eager"):
        device_report.main(flags)
    table = capsys.readouterr().out
    assert "|  | CPU | CPU compiled |" in table
    assert len(re.findall(r"\| \d+\.\d ms", table)) == 2 + 2 * 2


def test_a_failed_cell_is_shown_and_fails_the_command(monkeypatch, capsys):
    monkeypatch.setattr(device_report, "terms_seconds", lambda *_: 1 / 0)
    monkeypatch.setattr(device_report, "step_seconds", lambda *_: 0.002)
    with pytest.raises(SystemExit):
        device_report.main(["--accelerator", "cpu"])
    table = capsys.readouterr().out
    assert "chunks, CPU: ZeroDivisionError" in table
    assert "| ratio | 2.0 ms | 2.0 ms |" in table

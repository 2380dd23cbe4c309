"""Every family's gradient steps wait for nothing, and compile to one graph."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.testing import assert_close

import lit_pso
from lit_pso import UserError
from tests.families.runs import fit, fit_with_stops, wrap_phases
from tests.families.table import CLOSED_FORMS
from tests.families.waits import Operators, WaitCounter


def test_the_counter_sees_each_kind_of_wait():
    x = torch.eye(2)
    for job in (x.sum().item, x.unique, lambda: x[x > 0], lambda: torch.linalg.cholesky(x)):
        with Operators() as seen:
            job()
        assert seen.waits


def test_no_gradient_step_waits(name):
    descending = set()

    def note(trainer, module, *args):
        descending.update([module.phase.name] if module.phase.descends else [])

    fit(name, callbacks=[counter := WaitCounter(), LambdaCallback(on_train_batch_start=note)])
    assert {phase for phase, *_ in counter.steps} == descending
    assert descending or name in CLOSED_FORMS
    assert [(phase, waits) for phase, waits, _ in counter.steps if waits] == []


def test_each_phase_compiles_to_one_graph_with_the_same_result(name):
    if name in CLOSED_FORMS:
        pytest.skip("It takes no gradient steps.")
    graphs = []

    def backend(graph, inputs, **options):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    eager = fit(name, callbacks=[counter := WaitCounter()], precision="64-true")
    with torch.compiler.set_stance(force_backend=backend):
        compiled = fit(name, changes={"compile": True}, precision="64-true")
    assert len(graphs) == len({phase for phase, *_ in counter.steps})
    assert_close(compiled.state_dict(), eager.state_dict(), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("name", ["generator"], indirect=True)
def test_a_fit_that_inductor_compiles_resumes_exactly(name, exactly, tmp_path, monkeypatch):
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)  # It compiles sooner.
    unbroken = fit(name, changes={"compile": True})
    assert fit_with_stops(name, tmp_path, changes={"compile": True})[1]
    resumed = lit_pso.load(tmp_path / "checkpoints/best.ckpt")
    assert_close(resumed.state_dict(), unbroken.state_dict(), **exactly)
    assert unbroken.signed_monitor == pytest.approx(fit(name).signed_monitor, abs=0.02)


@pytest.mark.parametrize("name", ["regression"], indirect=True)
def test_a_step_that_reads_a_value_is_refused_and_not_frozen(name):
    def prepare(model, data):
        loss = model._loss
        model._loss = lambda rows, index: loss(rows, index) * (2 if index > 3 else 1)

    with pytest.raises(UserError, match=r"leave out --model\.compile"):
        fit(name, prepare=prepare, changes={"compile": True})


@pytest.mark.parametrize("name", ["gp_regression"], indirect=True)
def test_a_guarded_phase_skips_a_failed_step_and_stops_if_they_go_on(name):
    def spoiling(steps):
        def spoil(work, phase):
            if work is not phase.step or phase.name != "gradient steps":
                return work
            return lambda rows, index: work(rows, index) * (torch.nan if index in steps else 1)

        return lambda model, data: wrap_phases(model, spoil)

    recovered = fit(name, prepare=spoiling({2}))
    assert recovered.signed_monitor == pytest.approx(fit(name).signed_monitor, abs=0.1)
    with pytest.raises(UserError, match=r"diverged.*not finite"):
        fit(name, prepare=spoiling(range(1, 99)))

"""Every family's gradient steps wait for nothing, and can be compiled."""

import pytest
import torch
from torch.testing import assert_close

from lit_pso import UserError
from tests.families.runs import fit
from tests.families.table import CLOSED_FORMS
from tests.families.waits import Operators, WaitCounter


def test_the_counter_sees_each_kind_of_wait():
    x = torch.eye(2)
    for job in (x.sum().item, x.unique, lambda: x[x > 0], lambda: torch.linalg.cholesky(x)):
        with Operators() as seen:
            job()
        assert seen.waits


def test_no_gradient_step_waits(name):
    if name in CLOSED_FORMS:
        pytest.skip("It takes no gradient steps.")
    fit(name, callbacks=[counter := WaitCounter()])
    assert counter.steps
    assert [waits for waits in counter.steps if waits] == []


@pytest.mark.parametrize("name", ["density"], indirect=True)
@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_a_compiled_step_gives_the_same_result(name):
    graphs = []

    def backend(graph, inputs, **options):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        compiled = fit(name, changes={"compile": True}, precision="64-true")
    assert graphs
    assert_close(compiled.state_dict(), fit(name, precision="64-true").state_dict())


@pytest.mark.parametrize("name", ["gp_regression"], indirect=True)
def test_a_guarded_step_that_fails_is_skipped_and_the_fit_stops_if_they_go_on(name):
    def spoiling(steps):
        def prepare(model, data):
            step = model.training_step
            model.training_step = lambda batch, batch_idx: (
                step(batch, batch_idx) * (torch.nan if model.steps_done in steps else 1)
            )

        return prepare

    recovered = fit(name, prepare=spoiling({2}))
    assert recovered.signed_monitor == pytest.approx(fit(name).signed_monitor, abs=0.1)
    with pytest.raises(UserError, match=r"diverged.*not finite"):
        fit(name, prepare=spoiling(range(1, 99)))

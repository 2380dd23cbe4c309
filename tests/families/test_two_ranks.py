"""Every family does on two ranks what one process does with both ranks' rows and noise.

The fits are in float64, so that they stay together over all their steps.
"""

import pytest
import torch
from lightning.pytorch import Callback
from torch.testing import assert_close

import lit_pso
from tests.families.noise import Tape, same
from tests.families.runs import fit, fit_with_stops, make_data, results
from tests.families.table import CLOSED_FORMS, COUPLED
from tests.families.waits import WaitCounter
from tests.processes import PAIR_ACCELERATOR, start_pair

OPTIONS = {"accelerator": PAIR_ACCELERATOR, "precision": "64-true"}
ROUNDING = {"atol": 1e-6, "rtol": 1e-6}


class Steps(Callback):
    """Keeps each step's gradient, and the parameters after it."""

    def __init__(self):
        self.gradients, self.parameters = [], []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.gradients.append([p.grad.to("cpu", copy=True) for p in optimizer.parameters()])

    def on_train_batch_end(self, trainer, module, *args):
        self.parameters.append([p.detach().to("cpu", copy=True) for p in module.parameters()])


def watched_fit(name, folder, tape, devices, *others, **options):
    steps = Steps()
    options |= OPTIONS | {"prepare": options.get("prepare", tape.attach)}
    model = fit(name, folder, devices=devices, callbacks=[*others, steps], **options)
    kept = {"gradients": steps.gradients, "parameters": steps.parameters, "draws": tape.draws}
    return kept | {"weights": model.state_dict()}


def run_rank(name, folder):
    seen = watched_fit(name, folder, Tape(), 2, counter := WaitCounter(), max_time="01:00:00:00")
    seen["steps"] = counter.steps
    resumed, _ = fit_with_stops(name, folder / "stopped", devices=2, **OPTIONS)
    model = lit_pso.load(folder / "checkpoints/best.ckpt")
    seen["results"] = results(name, model, folder / "two.csv", devices=2, **OPTIONS)
    torch.save(seen | {"resumed": resumed.state_dict()}, folder / f"rank{resumed.global_rank}.pt")


@pytest.fixture(scope="module")
def folder(name, tmp_path_factory):
    folder = tmp_path_factory.mktemp(name)
    for process in start_pair(folder, run_rank, name, folder):
        process.finish()
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in (0, 1)]


def test_parameters_are_equal_across_ranks_after_every_step(ranks, exactly):
    for kept in ("parameters", "weights"):
        assert_close(ranks[0][kept], ranks[1][kept], **exactly)


def test_a_step_waits_for_nothing_and_its_one_collective_is_the_gradients(name, ranks):
    for rank in ranks:
        seen = {(*waits, *collectives) for _, waits, collectives in rank["steps"]}
        assert seen == (set() if name in CLOSED_FORMS else {("allreduce_",)})


def test_ranks_draw_their_own_noise(ranks):
    first, second = (rank["draws"] for rank in ranks)
    steps = [key for key in first if key[-1] != "other"]
    assert [key for key in steps if same(first[key], second[key])] == []


def test_every_gradient_and_the_weights_equal_one_processs(name, ranks):
    def halve(model, data):
        data.batch_size //= 2

    in_turn = {"prepare": halve, "accumulate_grad_batches": 2} if name in COUPLED else {}
    alone = watched_fit(name, None, Tape([rank["draws"] for rank in ranks]), 1, **in_turn)
    for kept in ("gradients", "weights"):
        assert_close(ranks[0][kept], alone[kept], **ROUNDING)


def test_a_fit_stopped_in_every_phase_ends_as_an_unbroken_one(ranks):
    for rank in ranks:
        assert_close(rank["resumed"], rank["weights"], atol=1e-5, rtol=1e-6)


def test_metrics_and_predictions_on_an_odd_set_equal_one_processs(name, folder, ranks):
    model = lit_pso.load(folder / "checkpoints/best.ckpt")
    metrics, predictions = results(name, model, folder / "one.csv", **OPTIONS)
    assert len(make_data(name).split("test")) % 2
    for rank in ranks:
        assert_close(rank["results"][0], metrics, **ROUNDING)
    assert ranks[0]["results"][1] == predictions

import copy
import io

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from lit_pso import ntk
from lit_pso.callbacks import KernelAlignment
from lit_pso.callbacks.kernel_alignment import plan
from lit_pso.callbacks.kernel_alignment.schedule import Schedule
from lit_pso.core.errors import UserError
from lit_pso.data import TensorData
from lit_pso.modules import Regression

no_figures = pytest.mark.filterwarnings("ignore:No logger takes figures")


class Stranger(LightningModule):
    """A module that knows nothing of this package, and has no `forward`."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return (self.model(batch + 0.1 * torch.randn_like(batch)) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


class Late(Stranger):
    """A module with a probe of its own, from step 3 on."""

    def kernel_probe(self, count):
        x = torch.linspace(-1, 1, count)[:, None]
        probe = ntk.KernelProbe(self.model, x, force=torch.cos, names=["$price_$"])
        return probe if self.global_step >= 3 else None


def mlp(features, outputs=1):
    return nn.Sequential(nn.Flatten(), nn.Linear(features, 8), nn.Tanh(), nn.Linear(8, outputs))


def fit(module, x, *callbacks, steps=4, logger=False, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(
        max_steps=steps,
        callbacks=list(callbacks),
        logger=logger,
        enable_checkpointing=False,
        log_every_n_steps=1,
        **quiet | options,
    )
    trainer.fit(module, (x for _ in range(100)))


def saved_steps(folder):
    return [int(np.load(path)["step"]) for path in sorted(folder.glob("*.npz"))]


@no_figures
@pytest.mark.parametrize(
    ("first", "options"),
    [
        (lambda: nn.Linear(3, 8), {}),
        (lambda: nn.Linear(3, 8), {"accumulate_grad_batches": 2, "precision": "bf16-mixed"}),
        (lambda: nn.LazyLinear(8), {}),
    ],
)
def test_training_is_identical_with_the_callback_on_or_off(first, options, tmp_path):
    x, states = torch.randn(16, 3), []
    for callbacks in ([], [KernelAlignment(x, every_n_steps=1, save=tmp_path)]):
        torch.manual_seed(1)
        module = Stranger(nn.Sequential(first(), nn.BatchNorm1d(8), nn.Dropout(), mlp(8)))
        fit(module, x, *callbacks, **options)
        states.append(module.state_dict())
    assert saved_steps(tmp_path)[-4:] == [1, 2, 3, 4]
    torch.testing.assert_close(*states, atol=0, rtol=0)


@pytest.mark.parametrize("shape", [(1,), (2,), (5,), (3, 4, 4)])
def test_tensorboard_gets_the_numbers_and_figures_for_any_input(shape, tmp_path):
    x, y = torch.randn(30, *shape), torch.randn(30)
    module, logger = Stranger(mlp(x[0].numel())), TensorBoardLogger(tmp_path)
    gram = ntk.gram(module.model, x)
    fit(module, x, KernelAlignment(x, y, k=4, optimizer=False), logger=logger)

    events = EventAccumulator(logger.log_dir).Reload()
    at_start = {tag: events.Scalars(tag)[0].value for tag in events.Tags()["scalars"]}
    values, vectors = np.linalg.eigh(gram.double().numpy())
    y = (y - y.mean()).numpy()
    expected = {
        "kernel/eigenvalue_1": values[-1],
        "kernel/eigenvalue_4": values[-4],
        "kernel/energy_target": np.square(y @ vectors[:, -4:]).sum() / (y @ y),
        "kernel/alignment": y @ gram.numpy() @ y / np.linalg.norm(values) / (y @ y),
        "kernel/effective_rank": values.sum() ** 2 / np.square(values).sum(),
    }
    assert {tag: at_start[tag] for tag in expected} == pytest.approx(expected, rel=1e-2)
    assert {"kernel/bandwidth", "kernel/energy_output", "kernel/energy_residual"} < set(at_start)
    for name in ("spectrum", "eigenfunctions", "shape", *["functions"] * (len(shape) == 1)):
        first, last = events.Images(f"kernel/{name}")
        assert (first.step, last.step) == (0, 4)
        assert len(Image.open(io.BytesIO(last.encoded_image_string)).getcolors(2**24)) > 50


@no_figures
def test_saved_snapshots_hold_the_kernel_of_their_step(tmp_path):
    x = np.random.default_rng(0).normal(size=(50, 2))
    module = Stranger(mlp(2))
    start = copy.deepcopy(module.model)
    callback = KernelAlignment(
        x, x[:, 0], 2, k=3, points=20, anchors=[[0, 1]], save=True, optimizer=False
    )
    fit(module, torch.randn(8, 2), callback, steps=5, default_root_dir=tmp_path)
    assert saved_steps(tmp_path / "kernel") == [0, 2, 4, 5]
    for step, net in ((0, start), (5, module.model)):
        with np.load(tmp_path / f"kernel/step_{step:07d}.npz") as file:
            saved = {name: torch.from_numpy(array) for name, array in file.items()}
        inputs, vectors = saved["inputs"], saved["eigenvectors"]
        assert vectors.shape == (20, 3)
        torch.testing.assert_close(ntk.gram(net, inputs) @ vectors, vectors * saved["eigenvalues"])
        torch.testing.assert_close(saved["residual"], inputs[:, :1] - net(inputs))
        assert saved["anchors"].tolist() == [[0, 1]]


@no_figures
@pytest.mark.parametrize(
    ("seconds", "points", "chosen"),
    [
        (1e-5, None, "512 points, all outputs, exact"),
        (5e-4, None, "512 points, a random mix of the outputs, exact"),
        (5e-3, None, "90 points, a random mix of the outputs, sketched in 32"),
        (1.0, None, "64 points, a random mix"),
        (1.0, 100, "100 points, a random mix"),
    ],
)
def test_it_takes_what_it_can_afford_and_says_so(
    seconds, points, chosen, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(plan, "_pilot", lambda probe: plan.Pilot(seconds, 3))
    x = torch.randn(600, 3)
    fit(Stranger(mlp(3, 3)), x[:4], KernelAlignment(x, x, points=points, save=tmp_path), steps=1)
    assert chosen in capsys.readouterr().out
    with np.load(tmp_path / "step_0000000.npz") as saved:
        assert len(np.unique(saved["inputs"], axis=0)) == int(chosen.split()[0])
        np.testing.assert_array_equal(saved["target"], saved["inputs"])


@no_figures
@pytest.mark.parametrize(("tied", "chosen"), [(False, "all outputs"), (True, "a random mix")])
def test_it_allows_for_per_sample_gradients(tied, chosen, monkeypatch, capsys):
    monkeypatch.setattr(plan, "_timed_pass", lambda *_: (0.01, 3))
    net, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)), torch.randn(100, 3)
    if tied:
        net[2].weight = net[0].weight
    fit(Stranger(net), x[:4], KernelAlignment(x), steps=1)
    assert f"100 points, {chosen}" in capsys.readouterr().out


@no_figures
def test_it_plans_by_a_models_own_length(monkeypatch, capsys):
    """Two steps cannot afford the exact kernel, as a run of unknown length could."""
    monkeypatch.setattr(plan, "_pilot", lambda probe: plan.Pilot(1e-3, 1))
    x = torch.randn(512, 3)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(max_epochs=-1, callbacks=[KernelAlignment(x)], **options)
    trainer.fit(Regression(steps=2), TensorData(x, x[:, 0]))
    assert "512 points, all outputs, sketched" in capsys.readouterr().out


def test_a_modules_own_probe_is_watched_from_when_it_has_one(tmp_path):
    callback = KernelAlignment(every_n_steps=5, k=2, save=tmp_path)
    fit(Late(mlp(1)), torch.randn(8, 1), callback, steps=5, logger=TensorBoardLogger(tmp_path))
    assert saved_steps(tmp_path) == [3, 5]


def test_it_warns_once_if_no_logger_takes_figures(tmp_path):
    x, logger = torch.randn(8, 2), CSVLogger(tmp_path)
    with pytest.warns(UserWarning, match="No logger takes figures") as caught:
        fit(Stranger(mlp(2)), x, KernelAlignment(x, every_n_steps=1), logger=logger)
    assert sum("figures" in str(warning.message) for warning in caught) == 1
    table = np.genfromtxt(logger.experiment.metrics_file_path, delimiter=",", names=True)
    assert table["step"].tolist() == [0, 1, 2, 3, 4]


@no_figures
@pytest.mark.parametrize(("optimizer", "steps"), [(False, [0]), (True, [])])
def test_a_diverged_network_is_skipped(optimizer, steps, tmp_path):
    x = torch.randn(8, 2)
    callback = KernelAlignment(x, every_n_steps=1, save=tmp_path, optimizer=optimizer)
    fit(Stranger(mlp(2)), x * torch.nan, callback)
    assert saved_steps(tmp_path) == steps


@pytest.mark.parametrize("step_cost", [0.003, 0.5])
@pytest.mark.parametrize("steps", [2000, 100_000])
def test_the_default_schedule_keeps_to_its_share_of_the_time(steps, step_cost):
    now = 0.0
    schedule = Schedule(None, clock=lambda: now)
    for step in range(steps + 1):
        if schedule.due(step) or step == steps:
            with schedule.taking(step):
                now += 0.2
        now += step_cost
    assert now < 1.07 * steps * step_cost
    assert len(schedule.steps) < 40
    assert steps * step_cost < 10 or schedule.steps[-2] > 0.7 * steps


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"targets": [1.0]}, "only with `inputs`"),
        ({"inputs": [[1.0, 2.0]], "targets": [1.0, 2.0]}, "1 inputs but 2 targets"),
        ({"inputs": [[1.0, 2.0]], "targets": [[1.0, 2.0]]}, "targets have shape"),
        ({"inputs": [[1.0, np.nan]]}, "finite"),
        ({"inputs": {"x": 1}}, "one tensor or array"),
        ({"inputs": [[1.0, 2.0]], "anchors": [1.0, 2.0]}, "anchors have shape"),
        ({"inputs": [[1.0, 2.0]], "net": "encoder"}, "no submodule 'encoder'.*'model'"),
        ({"inputs": [[1.0, 2.0]], "every_n_steps": 0}, "every_n_steps"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(UserError, match=message):
        fit(Stranger(mlp(2)), torch.randn(8, 2), KernelAlignment(**arguments))

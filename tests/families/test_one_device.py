"""Every family resumes exactly, keeps to its device, and takes the precision that it can stand."""

import inspect

import pytest
import torch
from torch.testing import assert_close

import lit_pso
from lit_pso import metrics, modules
from tests.families.runs import fit, fit_with_stops, make_data, wrap_phases
from tests.families.table import FAMILIES


@pytest.fixture(scope="module")
def unbroken(name):
    return fit(name)


def descendants(cls):
    return {cls}.union(*map(descendants, cls.__subclasses__()))


def test_the_table_has_every_family():
    ours = {c for c in descendants(modules.BaseModule) if c.__module__.startswith("lit_pso.")}
    listed = {type(family.model()) for family in FAMILIES.values()}
    composed = {modules.BackboneGPRegression}  # It has no code of its own.
    assert {cls for cls in ours if not inspect.isabstract(cls)} == listed | composed


def test_a_fit_stopped_in_every_phase_ends_as_an_unbroken_one(name, unbroken, exactly, tmp_path):
    _, stops = fit_with_stops(name, tmp_path)
    resumed = lit_pso.load(tmp_path / "checkpoints/best.ckpt")
    assert stops or name == "kernel_score"  # Its fit is a single step.
    assert_close(resumed.state_dict(), unbroken.state_dict(), **exactly)


def test_no_tensor_is_made_off_the_models_device(name, unbroken, exactly, monkeypatch):
    """One made without a device lands on `meta`, where it raises or spoils the weights."""

    def on(device, function):
        def call(*args, **kwargs):
            with torch.device(device):
                return function(*args, **kwargs)

        return call

    for metric in map(vars(metrics).get, metrics.__all__):  # Those are made first, then moved.
        monkeypatch.setattr(metric, "__init__", on("cpu", metric.__init__))

    def prepare(model, data):
        wrap_phases(model, lambda function, phase: on("meta", function))
        model.training_input = on("meta", model.training_input)
        model.evaluate = on("meta", model.evaluate)

    model = fit(name, prepare=prepare).eval()
    assert_close(model.state_dict(), unbroken.state_dict(), **exactly)
    assert_close(model.progress.metrics, unbroken.progress.metrics, **exactly)
    if FAMILIES[name].input:
        x = make_data(name).split("test").x
        tensors = [
            {key: column for key, column in predict(x).items() if torch.is_tensor(column)}
            for predict in (on("meta", model.predict), model.predict)
        ]
        assert_close(*tensors)
    if hasattr(model, "sample"):
        given = [torch.zeros(model.schema.conditions.features)] if model.schema.given else []
        assert on("meta", model.sample)(3, *given).isfinite().all()


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def test_mixed_precision_and_tf32_reach_surfaces_and_no_gp(name, unbroken, exactly, tf32):
    seen = set()

    def prepare(model, data):
        def watched(function, phase):
            def call(*args):
                reduced = torch.is_autocast_enabled(model.device.type)
                seen.add((reduced, torch.backends.cuda.matmul.fp32_precision))
                return function(*args)

            return call

        wrap_phases(model, watched)

    model = fit(name, prepare=prepare, precision="bf16-mixed")
    if "gp" in name or "bnn" in name:
        assert (True, "tf32") not in seen
        assert_close(model.state_dict(), unbroken.state_dict(), **exactly)
    else:
        assert (True, "tf32") in seen
        assert model.signed_monitor == pytest.approx(unbroken.signed_monitor, abs=0.05, rel=0.05)
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"

"""Every family resumes, loads, and takes the precision that it can stand."""

import copy
import inspect
import warnings

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import lit_pso
from lit_pso import UserError, modules
from lit_pso.training import make_trainer
from tests.families.runs import StopAt, fit, make_data, quality
from tests.families.table import CLOSED_FORMS, FAMILIES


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


def test_a_stopped_fit_resumes_without_its_warm_start_to_the_same_quality(name, unbroken, tmp_path):
    def no_start(model, data):
        model.warm_start = None

    stopped = fit(name, tmp_path, callbacks=[StopAt(1)])
    assert stopped.progress.finished == (name == "kernel_score")  # That has nothing to add up.
    fit(name, tmp_path, no_start, tmp_path / "checkpoints/last.ckpt")
    resumed = lit_pso.load(tmp_path / "checkpoints/best.ckpt")
    assert resumed.progress.finished
    assert quality(resumed) == pytest.approx(quality(unbroken), abs=0.15, rel=0.15)


def test_a_checkpoint_path_is_enough_for_a_new_model(name, tmp_path):
    fitted, data, best = fit(name, tmp_path), make_data(name), tmp_path / "checkpoints/best.ckpt"
    for job in ["validate", "test"] + ["predict"] * fitted.predicts:
        run = getattr(make_trainer(enable_progress_bar=False), job)
        options = {"datamodule": copy.copy(data)} | ({} if job == "predict" else {"verbose": False})
        with pytest.raises(UserError, match="no layers yet"):
            run(FAMILIES[name].model(), **options)
        with warnings.catch_warnings(action="ignore"):  # Of the checkpoint's callbacks.
            found = run(FAMILIES[name].model(), ckpt_path=best, **options)
        assert_close(*(numbers(result[0]) for result in (found, run(fitted, **options))))


def numbers(columns):
    return {key: value for key, value in columns.items() if not isinstance(value, list)}


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def test_mixed_precision_and_tf32_reach_surfaces_and_no_gp(name, unbroken, exactly, tf32):
    seen = set()

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if getattr(function, "__name__", "") in ("linear", "matmul", "baddbmm", "einsum"):
                reduced = torch.is_autocast_enabled(args[1].device.type)
                seen.add((reduced, torch.backends.cuda.matmul.fp32_precision))
            return function(*args, **(kwargs or {}))

    with Watching():
        model = fit(name, precision="bf16-mixed")
    if "gp" in name or "bnn" in name:
        assert (True, "tf32") not in seen
        assert_close(model.state_dict(), unbroken.state_dict(), **exactly)
    elif name not in CLOSED_FORMS:
        assert (True, "tf32") in seen
        assert quality(model) == pytest.approx(quality(unbroken), abs=0.05, rel=0.05)
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"

"""The GPs on tables, in Python."""

import copy
from unittest import mock

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import lit_pso
from lit_pso import gp, training
from lit_pso.core.errors import UserError
from lit_pso.data import TensorData
from lit_pso.modules import GPClassification, GPRegression
from lit_pso.training import make_trainer
from tests.families.runs import StopAt

SMALL = {"inducing": [24, 24], "hyper_steps": 25, "hyper_rows": 128}


def curve(x):
    return (2 * x[:, 0]).sin() + x[:, 1] ** 2 / 2


def table(rows=600, noise=0.1):
    x = 4 * torch.rand(rows, 2).double() - 2
    return x, curve(x) + noise * torch.randn(rows)


def sectors(x, classes):
    return (x[:, 0].atan2(x[:, 1]) / (2 * torch.pi) % 1 * classes).long()


def fit(model, x, y, folder=None, batch_size=128, **trainer):
    data = TensorData(x, y, batch_size=batch_size)
    training.fit(model, data, folder, enable_progress_bar=False, **trainer)
    return model


def rmse(model, truth=curve):
    x = 3 * torch.rand(500, 2).double() - 1.5
    return (model(x).mean[:, 0] - truth(x)).square().mean().sqrt()


@pytest.fixture(scope="module")
def two_targets():
    """A clean target in the millions and a noisy one, each with its own noise."""
    torch.manual_seed(0)
    x, y = table(2000)
    y = torch.stack([5e6 + 1e6 * y, -curve(x) + 0.5 * torch.randn(2000)], dim=1)
    return fit(GPRegression(**SMALL), x, y)


def test_targets_of_any_size_get_their_own_noise_and_honest_intervals(two_targets):
    x, y = table(4000)
    columns = two_targets.predict(x)
    errors = 5e6 + 1e6 * y - columns["mean_y0"]
    assert errors.square().mean().sqrt() < 1.15e5
    assert 0.92 < (errors.abs() < 1.96 * columns["std_y0"]).double().mean() < 0.98
    for name, noise in (("y0", 1e5), ("y1", 0.5)):
        learnt = (columns[f"std_{name}"] ** 2 - columns[f"latent_std_{name}"] ** 2).sqrt()
        assert_close(learnt, torch.full_like(learnt, noise), rtol=0.2, atol=0)


def test_the_two_parts_add_up_and_the_orthogonal_one_vanishes_at_the_points(two_targets, x):
    (parallel, orthogonal), whole = two_targets.decompose(x), two_targets.latent(x)
    assert_close(parallel.mean + orthogonal.mean, whole.mean)
    assert_close(parallel.variance + orthogonal.variance, whole.variance)
    points = two_targets.scaling.inverse(two_targets.gp.variational_strategy.point_blocks[0])
    at_points = two_targets.decompose(points)[1]
    assert at_points.mean[:, 1].abs().max() < 0.05 * orthogonal.mean[:, 1].abs().max()


def test_samples_come_in_the_units_of_the_data(two_targets, x):
    latent, draws = two_targets.latent(x[:5]), two_targets.sample_posterior(x[:5], 20_000)
    assert ((draws.mean(0) - latent.mean).abs() < 0.04 * latent.stddev).all()
    assert_close(draws.std(0), latent.stddev, rtol=0.03, atol=0)
    prior = two_targets.sample_prior(x[:5] / 2, 20_000)
    scale = two_targets.gp.covar_module.outputscale.sqrt() * two_targets.target_scaling.std
    assert_close(prior.std(0), scale.expand(5, 2), rtol=0.03, atol=0)


def test_predictions_need_no_default_device_and_ignore_autocast(two_targets, x):
    expected = two_targets.predict(x)
    with torch.device("meta"), torch.autocast("cpu", torch.bfloat16):
        assert_close(two_targets.predict(x), expected)
    assert two_targets.predict(x[:0])["mean_y0"].shape == (0,)


def test_a_fitted_model_factorises_once_and_is_differentiable_in_its_inputs(two_targets, x):
    with mock.patch.object(torch.linalg, "cholesky_ex", side_effect=AssertionError):
        assert torch.autograd.gradcheck(lambda x: two_targets(x).mean[:, 1], x[:3].requires_grad_())


def test_fewer_rows_than_points_give_the_exact_gp(x):
    model = GPRegression(hyper_steps=25, calibrate=False)
    data = TensorData(*table(50))
    make_trainer(enable_progress_bar=False).fit(model, datamodule=data)
    (inputs, y, *_), new = model.prepared(data.split("train")), model.scaled(x)
    kernel, mean = model.gp.covar_module, model.gp.mean_module.constant
    noisy = kernel(inputs).to_dense() + model.noise * torch.eye(40)
    weights = torch.linalg.solve(noisy, model.target_scaling(y) - mean)
    expected = model.target_scaling.inverse(mean + kernel(new, inputs).to_dense() @ weights)
    assert model.gp.variational_strategy.q.sizes == (40,)
    assert_close(model(x).mean, expected, atol=5e-3, rtol=0)


def test_duplicate_rows_do_not_pass_for_a_lack_of_noise():
    x, y = table(120, noise=0.3)
    model = fit(GPRegression(hyper_steps=40), x.repeat(3, 1), y.repeat(3))
    assert 0.2 < model.noise.sqrt() * model.target_scaling.std < 0.4
    assert rmse(model) < 0.25


def test_a_constant_input_and_a_constant_target_work():
    x, y = table()
    x = torch.cat([x, torch.full((600, 1), 7.0)], dim=1)
    assert (fit(GPRegression(**SMALL), x, y)(x).mean[:, 0] - curve(x)).std() < 0.06
    flat = fit(GPRegression(**SMALL), x, torch.full((600,), 3.0))(x)
    assert_close(flat.mean, torch.full_like(flat.mean, 3.0))
    assert flat.stddev.max() < 0.2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"natural_lr": None, "lr": 0.01},
        {"covariance": ["full", "prior"], "tighter": False},
        {"inducing": [3, 3, 4], "placement": gp.GreedyVariancePlacement(points_per_round=4)},
        {"float64": False},
    ],
    ids=["natural", "adam", "odvgp", "three greedy blocks", "float32"],
)
def test_gradient_steps_improve_on_the_closed_form(options):
    (x, y), settings = table(), SMALL | {"inducing": [5, 5], "search": False} | options
    start, refined = (fit(GPRegression(**settings, steps=steps), x, y) for steps in (0, 40))
    before, after = (m.elbo(m.scaled(x), y.reshape(-1, 1), len(x)) for m in (start, refined))
    if "covariance" in options:  # ODVGP's bound gains from more noise, which validation may undo.
        assert refined.trainer.callback_metrics["train/elbo"] > before / 2
    else:
        assert after > before
        assert rmse(refined) < 0.9 * rmse(start)


def test_a_closed_form_cut_short_is_usable_and_resumes_to_the_whole_pass(tmp_path):
    x, y = table()
    fit(GPRegression(**SMALL), x, y, tmp_path, callbacks=[StopAt(2)])
    last = tmp_path / "checkpoints/last.ckpt"
    assert rmse(lit_pso.load(last.with_name("best.ckpt"))) < 0.15
    resumed, data = lit_pso.load(last), TensorData(x, y, batch_size=128)
    make_trainer(tmp_path, enable_progress_bar=False).fit(resumed, datamodule=data, ckpt_path=last)
    assert_is_the_closed_form(resumed, data.split("train"))


def assert_is_the_closed_form(model, train):
    before = model.latent(train.x)
    targets = model.regression_targets(train.y)
    gp.fit_closed_form(model.gp, model.scaled(train.x), targets, model.noise)
    after = model.latent(train.x)
    assert_close((before.mean, before.stddev), (after.mean, after.stddev))


def test_an_earlier_fit_cut_short_on_a_few_points_goes_on_with_all(tmp_path):
    (x, y), last = table(), tmp_path / "checkpoints/last.ckpt"
    fit(GPRegression(**SMALL | {"inducing": [5]}, steps=4), x, y, tmp_path)
    old = torch.load(last)
    old["state_dict"].pop("_extra_state")
    old["state_dict"]["placed"] = torch.zeros(48, 2)
    old["lit_pso"] |= {"format": 2, "progress": {"phase": 1, "finished": False}}
    torch.save(old, last)
    model, trainer = (
        GPRegression(**SMALL, steps=4),
        make_trainer(tmp_path, enable_progress_bar=False),
    )
    trainer.fit(model, TensorData(x, y, batch_size=128), ckpt_path=last)
    assert model.gp.variational_strategy.q.sizes == (24, 24)
    assert rmse(model) < 0.1


def test_a_second_closed_form_keeps_the_kernel_and_serves_its_new_rows(caplog):
    x, y = table(60)
    model = fit(GPRegression(**SMALL), x / 4 + 1.5, curve(x / 4 + 1.5).abs() + y - curve(x) + 1)
    kernel = copy.deepcopy(model.gp.covar_module.state_dict())
    x, y = table()
    assert (fit(model, x, y)(x).mean[:, 0] - curve(x)).square().mean().sqrt() < 0.25
    assert_close(model.gp.covar_module.state_dict(), kernel)
    assert caplog.text.count("forgets its earlier rows") == 1


def test_rows_codes_a_dataframe_for_the_exported_model():
    x = pd.DataFrame({"size": torch.randn(80).numpy(), "kind": ["b", "a"] * 40})
    y, x.loc[::7, "size"] = x["size"] + (x.kind == "a"), None
    model, data = GPRegression(**SMALL), TensorData(x, y, missing="keep")
    make_trainer(enable_progress_bar=False).fit(model, data)
    rows = model.rows(x[["kind", "size"]])
    assert model.schema.feature_names == ["size", "size is empty", "kind=a", "kind=b"]
    served = torch.export.export(model.exportable(), (rows,)).module()
    assert_close(served(rows)[0][:, 0], model.predict(x)["mean"])


@pytest.mark.parametrize("likelihood", ["heteroscedastic", "student_t", "warped", "count"])
def test_the_moments_work_under_vmap_and_export(likelihood):
    x, y = table(100)
    options = SMALL | {"hyper_steps": 3, "covariance": ["full", "prior"]}
    model = fit(GPRegression(**options, likelihood=likelihood), x, y.exp().ceil()).cpu()
    expected, rows = (model(x).mean, model(x).variance), {"x": {0: torch.export.Dim("rows")}}
    program = torch.export.export(model.exportable(), (x[:5],), dynamic_shapes=rows)
    assert_close(program.module()(x), expected)
    for moments in (model.exportable(), lambda x: (model(x).mean, model(x).variance)):
        assert_close(tuple(v[:, 0] for v in torch.func.vmap(moments)(x[:, None])), expected)


def test_a_subjects_rows_do_not_pass_for_fine_detail():
    subject = torch.arange(60).repeat(5)
    x = (4 * torch.rand(60, 2).double() - 2)[subject] + 0.01 * torch.randn(300, 2)
    y = x[:, 0] + 0.5 * torch.randn(60)[subject] + 0.05 * torch.randn(300)
    model = GPRegression([24], hyper_steps=25, likelihood="gaussian", calibrate=False)
    make_trainer(enable_progress_bar=False).fit(model, TensorData(x, y, group=subject))
    assert 0.35 < model.noise.sqrt() * model.target_scaling.std < 0.65
    assert rmse(model, lambda x: x[:, 0]) < 0.25


@pytest.mark.parametrize(
    ("classes", "likelihood"), [(2, None), (4, None), (4, gp.RobustMaxLikelihood)]
)
def test_classifiers_learn_and_reload_identically(tmp_path, classes, likelihood):
    x, new = table()[0], table()[0]
    model = GPClassification(**SMALL, likelihood=likelihood, steps=20)
    predicted = fit(model, x, sectors(x, classes), tmp_path)(new)
    assert (predicted.mode == sectors(new, classes)).double().mean() > 0.94
    assert predicted.log_prob(sectors(new, classes)).mean() > -0.2
    with torch.no_grad():
        assert lit_pso.load(tmp_path / "checkpoints/best.ckpt")(new).probs.equal(model(new).probs)


def test_batches_as_large_as_the_number_of_classes_train():
    x = table()[0]
    model = fit(
        GPClassification(**SMALL, steps=20, natural_lr=0.01), x, sectors(x, 4), batch_size=4
    )
    corners = x.new_tensor([[1, -1], [-1, -1], [-1, 1], [1, 1]])
    assert model.predict(corners)["label"] == ["1", "2", "3", "0"]


def test_mistakes_are_named(two_targets):
    x, y = table()
    with pytest.raises(UserError, match="floating-point y"):
        fit(GPRegression(), x, sectors(x, 3))
    with pytest.raises(UserError, match="integer y"):
        fit(GPClassification(), x, y)
    with pytest.raises(UserError, match="steps is -1"):
        GPRegression(steps=-1)
    with pytest.raises(UserError, match="columns x0, x1"):
        two_targets(x[:, :1])


def test_a_gp_that_took_steps_predicts_without_gradients(tmp_path):
    x, model = torch.randn(80, 2), GPClassification([8], hyper_steps=2, steps=2, search=False)
    training.fit(model, TensorData(x, (x[:, 0] > 0).long()), tmp_path, logger=False)
    for each in (model, lit_pso.load(tmp_path / "checkpoints/best.ckpt")):
        assert not each(x).probs.requires_grad

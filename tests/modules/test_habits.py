"""What Python users do: fit in loops, fit again, and pass dataframes."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import lit_pso
from datamodules import RegressionTable
from lit_pso import UserError, modules, pso
from lit_pso.data import TensorData, TwoTensors
from lit_pso.score import SSGE
from lit_pso.training import make_trainer
from tests.families.table import FAMILIES

GP = partial(modules.GPRegression, inducing=[32], hyper_steps=15, hyper_rows=64)


def fit(model, data, **options):
    make_trainer(enable_progress_bar=False, **options).fit(model, data)
    return model.eval()


def frame(rows=200):
    return pd.DataFrame(torch.randn(rows, 2).double().numpy(), columns=["a", "b"])


def test_fits_in_a_loop_differ_and_follow_the_callers_seed():
    x = torch.randn(100, 1)

    def member():
        return fit(FAMILIES["generator"].model(), TensorData(x)).progress.seed

    def seeded(seed, members):
        torch.manual_seed(seed)
        return *(member() for _ in range(members)), torch.rand(()).item()

    assert len(set(seeded(0, 3))) == 4
    assert seeded(1, 1) == seeded(1, 1)
    assert seeded(1, 1)[-1] != seeded(2, 1)[-1]


def test_scoring_leaves_the_callers_stream_where_it_was():
    model = fit(FAMILIES["generator"].model(), data := TensorData(torch.randn(100, 1)))
    before = torch.get_rng_state()
    make_trainer(enable_progress_bar=False).test(model, data, verbose=False)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("first", ["finished", "loaded", "stopped", "same trainer"])
def test_a_second_fit_learns_the_new_data(first, tmp_path):
    x = torch.randn(200, 1)
    trainer = make_trainer(tmp_path, logger=False, max_steps=3 if first == "stopped" else -1)
    trainer.fit(model := GP(), TensorData(x, x))
    if first == "loaded":
        model = lit_pso.load(tmp_path / "checkpoints/best.ckpt")
    trainer = trainer if first == "same trainer" else make_trainer()
    trainer.fit(model, TensorData(x, 1 - x))
    assert model(torch.tensor([[-1.0]])).mean.item() == pytest.approx(2, abs=0.1)


def test_a_second_fit_takes_a_new_label_among_the_inputs(tmp_path):
    model = GP(search=False, hyper_steps=2)
    for labels in "xy", "xyz":
        rows = frame(60).assign(kind=np.resize(list(labels), 60))
        rows.to_csv(path := tmp_path / f"{labels}.csv", index=False)
        (data := RegressionTable(path, target="b")).split("train")  # In its own columns.
        fit(model, data)
    assert model.has_training_rows


def test_a_second_fit_refuses_other_columns():
    model = fit(FAMILIES["regression"].model(), TensorData(x := torch.randn(100, 1), x))
    with pytest.raises(UserError, match=r"2 columns.*fitted to 1"):
        fit(model, TensorData(torch.randn(100, 2), x))


@pytest.mark.parametrize("name", ["density", "generator", "ratio", "sliced_score", "kernel_score"])
def test_every_kind_of_model_fits_again_and_takes_columns_by_name(name):
    def data(rows):
        return TwoTensors(rows, rows[["b", "a"]] + 1) if name == "ratio" else TensorData(rows)

    rows = 100 + frame(60) * [1, 10]
    model = fit(FAMILIES[name].model(), data(rows))
    assert fit(model, data(rows)).progress.finished
    if name != "generator":
        method = getattr(model, "log_prob", getattr(model, "score", model))
        assert_close(method(rows[["b", "a"]].assign(id="x")), method(rows.to_numpy()))


def test_a_dataframe_is_matched_by_name_with_its_text_and_its_types(tmp_path, caplog):
    rows = frame().assign(kind=["p", "q"] * 100)
    rows.assign(y=rows["a"] + (rows["kind"] == "q")).to_csv(tmp_path / "t.csv", index=False)
    model = fit(GP(), RegressionTable(tmp_path / "t.csv", "y"))
    new = pd.DataFrame({"kind": ["q", "p"], "b": [True, False], "a": pd.array([1, 0], "Int64")})
    assert model(new).mean.flatten().tolist() == pytest.approx([2, 0], abs=0.05)
    with pytest.raises(UserError, match="no column 'b'"):
        model(new.drop(columns="b"))
    assert model(new.assign(kind="r")).mean.flatten().tolist() == pytest.approx([1.5, 0.5], abs=0.2)
    assert "'r' is not one of the training values" in caplog.text
    renamed = pd.DataFrame([[1.0, 0, 0, 1]], columns=list("stuv"))
    assert model(renamed).mean.item() == pytest.approx(2, abs=0.05)
    assert "goes by position" in caplog.text


def test_tensor_data_takes_nullable_columns_and_follows_a_fitted_models_order():
    rows = frame().astype("Float64").assign(n=pd.array(np.arange(200) % 3, "Int64"), on=True)
    data = TensorData(rows, rows["n"])
    assert (data.schema.feature_names, len(data.schema.targets[0].categories)) == (list(rows), 3)
    turned = TensorData(rows[["on", "n", "b", "a"]], rows["n"], test_fraction=0, val_fraction=0)
    turned.schema = data.schema
    assert_close(turned.split("train").x.mean(0), torch.tensor(rows.mean().to_numpy(float)))
    assert str(turned) == "TensorData(200 train rows)"
    with pytest.raises(UserError, match="x has NaN"):
        TensorData(rows.mask(rows == 2))


def test_a_score_estimator_matches_queries_by_name():
    rows = frame() * [1, 10]
    estimator = SSGE(width=1.0, eigenfunctions=5).fit(rows)
    assert_close(estimator(rows[["b", "a"]]), estimator(rows))


def test_conditions_of_any_shape_are_taken_as_in_the_fit():
    given, down = torch.randn(60, 3, 3), partial(pso.Autoregressive, members=1, width=4, steps=2)
    data = TensorData(torch.randn(60, 1), given=given)
    model = fit(modules.ConditionalDensity(down=down, steps=2, draws=4), data)
    assert model.sample(2, given[:5]).shape == (5, 2, 1)
    x = torch.zeros(5, 1)
    assert_close(model.log_prob(x, given[:5]), model.log_prob(x, given[:5].flatten(1)))

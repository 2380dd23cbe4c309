"""Each subject stays on one side of a split, and an identifier is never an input."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch

from datamodules import RegressionTable, Table, TwoTables
from lit_pso.core.errors import UserError
from lit_pso.data import Batch, TensorData, TwoTensors

SPLITS = "train", "val", "test"


def visits(subjects=40, repeats=5, seed=0, spread=0.1):
    """Column `a` is near a level of the subject's own, and `y` is the subject's number."""
    rng = np.random.default_rng(seed)
    who = np.repeat(np.arange(subjects), repeats)
    a = rng.normal(size=subjects)[who] + spread * rng.normal(size=len(who))
    return pd.DataFrame({"a": a, "b": rng.normal(size=len(who)), "y": who.astype(float)})


def saved(frame, tmp_path, name="t.csv"):
    frame.to_csv(tmp_path / name, index=False)
    return tmp_path / name


def are_apart(parts):
    sets = [set(part.flatten().tolist()) for part in parts]
    return all(sets) and not any(a & b for a, b in itertools.combinations(sets, 2))


@pytest.mark.parametrize("excluded", [False, True])
@pytest.mark.parametrize(
    ("name", "label", "table"),
    [
        ("patient", "P{}", {"subjects": 12, "repeats": 50, "spread": 9}),
        ("CustomerID", "{}", {"spread": 9}),
        ("acct_no", "7{}", {}),
        ("contact", "u{}@example.com", {"subjects": 20, "repeats": 100, "spread": 9}),
        ("who", "Ann {}", {"subjects": 30, "repeats": 40}),
        ("tag", "x{}", {"subjects": 700, "repeats": 3, "spread": 9}),
    ],
)
def test_an_identifier_that_repeats_is_the_group(name, label, table, excluded, tmp_path, caplog):
    frame = visits(**table)
    frame[name] = [label.format(int(who)) for who in frame.y]
    with caplog.at_level("INFO"):
        data = RegressionTable(saved(frame, tmp_path), "y", exclude=[name] * excluded)
        assert data.schema.feature_names == ["a", "b"]
    assert f"{name!r} names {frame.y.nunique()} subjects" in caplog.text
    assert are_apart(data.split(split).y for split in SPLITS)
    train = data.split("train")
    assert train.group_indices().tolist() == pd.factorize(train.y.flatten().numpy())[0].tolist()


def test_an_excluded_number_is_the_group_only_if_it_is_arbitrary(tmp_path):
    frame = visits().assign(mouse=lambda f: f.y.astype(int), age=lambda f: (10 * f.b).astype(int))
    path = saved(frame, tmp_path)
    assert RegressionTable(path, "y", exclude=["mouse", "age"]).schema.group == "mouse"
    path = saved(frame.drop(columns="mouse"), tmp_path)
    assert RegressionTable(path, "y", exclude=["age"]).schema.group is None


@pytest.mark.parametrize("excluded", [False, True])
@pytest.mark.parametrize(("count", "repeats"), [(3, 100), (30, 10), (50, 20), (150, 30)])
def test_an_ordinary_category_is_no_group(count, repeats, excluded, tmp_path):
    frame = visits(count, repeats, spread=2).assign(shop=lambda f: "s" + f.y.astype(str))
    frame["rank"] = range(len(frame))
    data = RegressionTable(saved(frame, tmp_path), "y", exclude=["shop"] * excluded)
    assert data.schema.group is None
    assert len(data.schema.inputs) == 4 - excluded
    assert data.split("train").group is None


def test_serial_numbers_are_left_out_unless_they_are_asked_for(tmp_path):
    path = saved(visits().assign(order_id=range(700, 900)), tmp_path)
    assert RegressionTable(path, "y").schema.feature_names == ["a", "b"]
    assert RegressionTable(path, "y", columns=["a", "order_id"]).schema.features == 2


def test_the_users_word_holds(tmp_path):
    frame = visits().assign(patient=lambda f: f.y, site=lambda f: f.y % 4)
    path = saved(frame, tmp_path)
    assert RegressionTable(path, "y", group=None).split("train").group is None
    assert RegressionTable(path, "y", categorical=["patient"]).schema.features == 43
    by_site = RegressionTable(path, "y", group="site")
    assert are_apart(by_site.split(split).y % 4 for split in SPLITS)
    with pytest.raises(UserError, match="There are 2 groups, and a split needs 3"):
        RegressionTable(saved(frame.assign(site=frame.y % 2), tmp_path), "y", group="site").split(
            "train"
        )


def test_a_schema_without_a_group_keeps_its_split(tmp_path):
    frame = visits()
    before = RegressionTable(saved(frame, tmp_path, "plain.csv"), "y")
    after = RegressionTable(saved(frame.assign(patient=frame.y), tmp_path), "y")
    after.schema = before.schema
    assert torch.equal(before.split("test").x, after.split("test").x)


@pytest.mark.parametrize(("name", "end"), [("to", "@example.com"), ("Full Name", " Smith")])
def test_a_density_never_models_an_identifier_however_few_its_owners(name, end, tmp_path):
    frame = visits(4, 100)
    frame[name] = frame.y.map(dict(enumerate(["Al", "Bo", "Cy", "Di"]))) + end
    assert Table(saved(frame, tmp_path)).schema.feature_names == ["a", "b", "y"]
    assert TensorData(frame).schema.feature_names == ["a", "b", "y"]


def test_tensors_take_labels_or_a_dataframes_identifier():
    frame = visits()
    for data in (
        TensorData(frame[["a"]].to_numpy(), frame.y, group=torch.tensor(frame.y)),
        TensorData(frame[["a"]].assign(subject="s" + frame.y.astype(str)), frame.y),
    ):
        assert data.schema.features == 1
        assert are_apart(data.split(split).y for split in SPLITS)


def test_copies_of_a_record_share_a_group():
    x = torch.randn(200, 3)
    rows = Batch.cat([TensorData(x.tile(2, 1)).split(split) for split in SPLITS])
    assert torch.equal(rows.group[:, None] == rows.group, rows.x[:, :1] == rows.x[:, 0])
    assert TensorData(x).split("train").group is None


def test_a_subject_of_both_samples_stays_on_one_side(tmp_path):
    frames = [visits(seed=seed).assign(y=lambda f, s=seed: f.y + 20 * s) for seed in (0, 1)]
    paths = [saved(f.assign(patient=f.y), tmp_path, f"{i}.csv") for i, f in enumerate(frames)]
    groups = {"numerator_group": frames[0].y, "denominator_group": frames[1].y}
    for data in (TwoTables(*paths), TwoTensors(*frames, **groups)):
        assert are_apart(data.split(split).x[:, 2] for split in SPLITS)
        assert len(torch.cat([data.split(split).group for split in SPLITS]).unique()) == 60

"""Of fresh normal rows of any kind, 5% have a p-value under 0.05; and odd rows rank high."""

import logging
import math

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors

import lit_pso
from lit_pso.pso.starts.outliers import NeighbourDetector

HOLDS = pytest.approx(0.05, abs=0.02)
QUICK = "--config=configs/anomaly.yaml", "--trainer.callbacks=[]", "--trainer.max_steps=1"
QUICK += "--model.down=lit_pso.pso.Gaussian", "--trainer.logger=false"
QUICK += "--model.table.steps=1", "--model.table.width=4"
QUICK += "--model.surface=lit_pso.nets.DenseSurface", "--model.surface.width=4"
BEST = "runs/anomaly/version_0/checkpoints/last.ckpt"


def rows(count, columns=4):
    """A thin sheet, with two modes in the second column."""
    x = torch.randn(count, 1) + 0.2 * torch.randn(count, columns)
    x[:, 1] += 3 * torch.randint(2, (count,))
    return x


def with_gaps(x, share):
    return x.masked_fill(torch.rand(x.shape) < share, math.nan)


def fitted(x, labels=None):
    detector = NeighbourDetector(labels or [0] * x.shape[1])
    detector.fit(x, torch.arange(len(x)))
    return detector


def flagged(found):
    return float((found.p_value < 0.05).double().mean())


@pytest.mark.parametrize("share", [0, 0.15])
def test_p_values_hold_with_gaps_in_either_table(share):
    detector = fitted(with_gaps(rows(1500), share))
    assert flagged(detector(rows(1500))) == HOLDS
    assert flagged(detector(rows(1500).index_fill(1, torch.tensor(1), math.nan))) == HOLDS
    assert flagged(detector(with_gaps(rows(1500), 0.3))) == HOLDS
    assert detector(torch.full((1, 4), math.nan)).p_value == 1
    assert detector(torch.tensor([[2.0, math.nan, -2, 2]])).p_value < 0.01


def test_p_values_hold_where_half_the_cells_of_a_wide_table_are_empty():
    detectors = [fitted(with_gaps(rows(1000, 10), 0.5)) for _ in range(3)]
    assert np.mean([flagged(each(rows(500, 10))) for each in detectors]) == HOLDS


def test_a_training_row_does_not_vouch_for_itself():
    x = rows(600)
    assert flagged(fitted(x)(x)) == pytest.approx(0.05, abs=0.005)


def test_a_label_never_seen_is_at_least_as_odd_as_a_rare_one():
    x = torch.column_stack([rows(700), torch.randint(2, (700,))])
    x[:2, -1] = 2
    detector, fresh = fitted(x, [0, 0, 0, 0, 3]), rows(50)
    rare, new = (detector(torch.column_stack([fresh, torch.full((50,), i)])) for i in (2, -1))
    assert flagged(rare) == flagged(new) == 1
    assert (new.score >= rare.score).all()
    assert (new.shares.argmax(1) == 4).all()


def test_rows_off_a_thin_sheet_rank_higher_than_by_five_neighbours():
    def sheet(count):
        x = torch.randn(count, 6)
        return torch.column_stack([x, x[:, :2].sum(1) + 0.05 * torch.randn(count)])

    train, test, odd = sheet(800), sheet(400), torch.arange(400) < 100
    test[odd, -1] += 1
    scale = train.std(0)
    peer = NearestNeighbors().fit(train / scale).kneighbors(test / scale)[0].mean(1)
    assert roc_auc_score(odd, fitted(train)(test).score) > roc_auc_score(odd, peer) + 0.1


@pytest.mark.parametrize("kind", ["subjects", "copies"])
def test_p_values_hold_for_new_subjects_and_beside_copies(kind, cli, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "lit_pso")
    noise, times = (0.05, 3) if kind == "subjects" else (0, 2)

    def table(count):
        x = torch.randn(count, 4).repeat(times, 1) + noise * torch.randn(times * count, 4)
        return pd.DataFrame(x.numpy(), columns=list("abcd"))

    train = table(800)
    if kind == "subjects":
        train["patient"] = [f"P{i % 800}" for i in range(len(train))]
    train.to_csv("t.csv", index=False)
    cli("fit", *QUICK, "--data.path=t.csv", *["--data.exclude=[patient]"] * (kind == "subjects"))
    assert "training rows. Guard it" in caplog.text
    assert flagged(lit_pso.load(BEST).oddness(table(800))) == HOLDS


def test_a_new_or_rare_label_is_flagged_and_an_empty_one_is_not(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def table(count, sites):
        frame = pd.DataFrame(rows(count).numpy(), columns=list("abcd"))
        return frame.assign(site=np.random.default_rng(0).choice(sites, count))

    train = table(1000, ["north", "south", "north", "south", ""])
    train.loc[:3, "site"] = "west"
    train.to_csv("t.csv", index=False)
    cli("fit", *QUICK, "--data.path=t.csv", "--data.missing=keep")
    east = table(10, ["east"])
    pd.concat([east, east.assign(site="west"), table(1000, [""])]).to_csv("new.csv", index=False)
    cli("predict", "--ckpt_path", BEST, "--input=new.csv", "--output=out.csv")
    out = pd.read_csv("out.csv")
    assert (out.p_value[:20] < 0.01).all()
    assert (out.anomaly_score[:10].to_numpy() >= out.anomaly_score[10:20]).all()
    assert out.odd_columns[:20].str.startswith("site").all()
    assert (out.p_value[20:] < 0.05).mean() == HOLDS
    from_python = lit_pso.load(BEST).oddness(pd.read_csv("new.csv")[:20])
    assert from_python.score.tolist() == pytest.approx(list(out.anomaly_score[:20]), rel=1e-4)

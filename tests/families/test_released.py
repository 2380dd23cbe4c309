"""Checkpoints that earlier versions wrote still give what they gave then."""

import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import lit_pso
from tests.families.release import CURRENT, RELEASED, write_output
from tests.families.runs import fit, quality
from tests.families.table import FAMILIES


def test_every_family_has_a_checkpoint_in_this_format():
    found = {path.stem for path in CURRENT.glob("*.ckpt")}
    assert found == set(FAMILIES), "Run: python -m tests.families.release"


@pytest.mark.parametrize(
    "checkpoint", sorted(RELEASED.glob("*/*.ckpt")), ids=lambda p: f"{p.parent.name}/{p.stem}"
)
def test_a_released_checkpoint_gives_its_output(checkpoint, tmp_path):
    write_output(checkpoint, tmp_path / "now.csv")
    now, then = map(pd.read_csv, (tmp_path / "now.csv", checkpoint.with_suffix(".csv")))
    assert then.select_dtypes("number").iloc[:, -1].nunique() > 1
    pd.testing.assert_frame_equal(now[then.columns], then, atol=1e-4, rtol=1e-3)


CUT_SHORT = RELEASED / "format_2/cut_short"


@pytest.mark.parametrize("name", sorted(p.stem for p in CUT_SHORT.iterdir()), indirect=True)
def test_a_released_fit_that_was_cut_short_goes_on_from_its_weights(name, tmp_path):
    """The GP classifier was stopped before its points were placed, and the others in training."""

    def weights(model):
        return {key: p.detach().clone() for key, p in model.named_parameters()}

    path, starts = CUT_SHORT / f"{name}.ckpt", []
    note = LambdaCallback(on_train_start=lambda _, model: starts.append(weights(model)))
    resumed = fit(name, tmp_path, ckpt_path=path, callbacks=[note])
    assert resumed.progress.finished
    assert quality(resumed) == pytest.approx(quality(fit(name)), abs=0.2, rel=0.2)
    if name != "gp_classification":
        then = weights(lit_pso.load(path))
        kept = [key for key in then if not key.startswith("ratio.")]  # A ratio refits its start.
        torch.testing.assert_close(
            *({key: each[key] for key in kept} for each in (starts[0], then))
        )

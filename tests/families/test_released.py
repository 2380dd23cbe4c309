"""Checkpoints that earlier versions wrote still give what they gave then."""

import pandas as pd
import pytest

from tests.families.release import CURRENT, RELEASED, write_output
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

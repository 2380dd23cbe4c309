"""Add a checkpoint and its output to `released/` for each family that has none in this format.

python -m tests.families.release

What is there is never rewritten: every later version must reproduce it.
"""

import contextlib
import functools
import json
import shutil
import tempfile
from pathlib import Path

import torch

from lit_pso.io.checkpoint import FORMAT, KEY
from lit_pso.training import make_trainer, quiet_lightning
from tests.families.runs import make_data
from tests.families.table import FAMILIES, write_data
from tests.processes import command

RELEASED = Path(__file__).with_name("released").absolute()
CURRENT = RELEASED / f"format_{FORMAT}"
_STEPS = 200  # Enough for every part of a model to show in its output.


def write_output(checkpoint, output):
    """What the command line predicts for the input beside a checkpoint, or else what it draws."""
    flags = "--ckpt_path", checkpoint, "--output", output, "--trainer.accelerator", "cpu"
    if source := FAMILIES[checkpoint.stem].input:
        command("predict", *flags, "--input", checkpoint.with_name(source))
    else:
        command("sample", *flags, "--count", 20)


def add(name):
    """Fit a family on the data in the current folder."""
    family = FAMILIES[name]
    longer = {"steps": _STEPS} if "steps" in family.model.keywords else {}
    torch.manual_seed(0)
    trainer = make_trainer(Path(name), logger=False, enable_progress_bar=False, accelerator="cpu")
    trainer.fit(functools.partial(family.model, **longer)(), make_data(name))
    checkpoint = torch.load(Path(name, "checkpoints/best.ckpt"), weights_only=True)
    placeless = json.dumps(checkpoint[KEY]["data"]).replace(f"{Path.cwd()}/", "")
    checkpoint[KEY]["data"] = json.loads(placeless)
    torch.save(checkpoint, CURRENT / f"{name}.ckpt")
    if family.input and not (CURRENT / family.input).exists():
        shutil.copy(family.input, CURRENT)
    write_output(CURRENT / f"{name}.ckpt", CURRENT / f"{name}.csv")


if __name__ == "__main__":
    CURRENT.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), quiet_lightning():
        write_data(Path(folder))
        for missing in sorted(FAMILIES.keys() - {path.stem for path in CURRENT.glob("*.ckpt")}):
            add(missing)

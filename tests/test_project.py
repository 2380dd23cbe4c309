"""What holds for the project as a whole: its imports, its configs and its docs."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import lit_pso

ROOT = Path(__file__).parents[1]
CONFIGS = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("configs/**/*.yaml"))
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

IMPORT_CHECK = """
import sys, torch, lit_pso
lit_pso.pso, lit_pso.nets, lit_pso.ntk, lit_pso.gp, lit_pso.load
assert "lightning" not in sys.modules
[getattr(lit_pso, name) for name in lit_pso.__all__]
assert torch.distributions.Distribution._validate_args
assert torch.get_default_dtype() == torch.float32
"""


def test_the_maths_imports_no_lightning_and_nothing_changes_torch():
    subprocess.run([sys.executable, "-c", IMPORT_CHECK], cwd=ROOT, check=True)


def model_settings(config):
    return yaml.safe_load((ROOT / config).read_text())["model"].get("init_args", {})


def data_flags(config, cifar_root):
    """Small data for a config, in the current folder."""
    rng = np.random.default_rng(0)
    if "blur" in config:
        return ["--data.root", cifar_root]
    if "cifar10" in config:
        # The closed-form recipe's blocks take a minute to factorise, whatever the data.
        smaller = ["--model.patches", 32] if Path(config).name == "conv_gp.yaml" else []
        if blocks := model_settings(config).get("inducing"):  # As do the published ones.
            smaller = ["--model.inducing", [[size // 16 for size in layer] for layer in blocks]]
        few = ["--data.batch_size", 2, "--data.rows", 20, "--data.val_fraction", 0.03]
        return ["--data.root", cifar_root, *few, *smaller]
    data = yaml.safe_load((ROOT / config).read_text()).get("data", {})
    if "examples" in config:
        return ["--data.rows", 200] if "rows" in data.get("init_args", {}) else []
    if data["class_path"] in ("datamodules.Images", "datamodules.TwoImageSets"):
        np.savez("images.npz", X=rng.random((30, 8, 8)), y=np.arange(30) % 2)
        sides = ["numerator", "denominator"] if "ratio" in config else ["path"]
        return [f"--data.{side}=images.npz" for side in sides]
    a, b = rng.normal(size=(2, 200))
    pd.DataFrame({"a": a, "b": b, "c": (a > b) * 1}).to_csv("table.csv", index=False)
    if data["class_path"] == "datamodules.TwoTables":
        return ["--data.numerator", "table.csv", "--data.denominator", "table.csv"]
    if "--data.given" in (ROOT / config).read_text():
        return ["--data.path", "table.csv", "--data.given", "c"]
    target = [] if data["class_path"] == "datamodules.Table" else ["--data.target", "c"]
    return ["--data.path", "table.csv", *target]


@pytest.mark.parametrize("config", CONFIGS)
def test_a_shipped_config_runs_from_any_folder(cli, config, cifar_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    steps = 5 if "3layer" in config else 3  # Placing each layer's points takes a step.
    cli("fit", "--config", config, *data_flags(config, cifar_root), "--trainer.max_steps", steps)
    (best,) = tmp_path.glob("runs/*/version_0/checkpoints/best.ckpt")
    model = lit_pso.load(best)
    assert np.isfinite(model.progress.metrics[model.monitor])


@pytest.mark.parametrize("name", ["docs/density.md", "docs/conv_gp.md"])
def test_the_python_on_a_page_runs(name):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(), re.DOTALL)
    exec(code, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    text = page.read_text()
    links = [page.parent / link for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    configs = [ROOT / name for name in re.findall(r"configs/[a-z0-9_/]+\.yaml", text)]
    scripts = [ROOT / f"benchmarks/{name}.py" for name in re.findall(r"benchmarks\.(\w+)", text)]
    assert [path for path in links + configs + scripts if not path.exists()] == []

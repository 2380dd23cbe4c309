"""The README and every page under docs/: their code runs, and what they name exists."""

import contextlib
import pkgutil
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from lit_pso.cli.arguments import early_arguments
from lit_pso.core.spec import class_paths
from tests.shipped import ROOT, smaller

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FILE_FLAGS = r"--input|--data\.(\w*path|numerator|denominator)"
COLUMN_FLAGS = r"(?:--keep|--data\.(?:columns|exclude|given|target)) +'?\[?([^]'\s]+)"


def blocks(page, languages):
    return re.findall(rf"```(?:{languages})\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    """The arguments of each line that runs our program."""
    script = "".join(blocks(page, "sh|bash")).replace("\\\n", " ")
    lines = re.findall(r"^(?:python train\.py|lit-pso) (.*)", script, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def pages(wanted):
    return pytest.mark.parametrize("page", [p for p in PAGES if wanted(p)], ids=lambda p: p.name)


@pages(lambda page: blocks(page, "python"))
def test_the_python_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("".join(blocks(page, "python")), {"__name__": "page"})


def write_stand_ins(page):
    """The page's modules, images, and a table with every column that its commands name."""
    for block in blocks(page, "python"):
        if module := re.match(r"# (\w+\.py)", block):
            Path(module[1]).write_text(block)
    rng = np.random.default_rng(0)
    np.savez("images.npz", X=rng.random((30, 8, 8)), y=np.arange(30) % 2)
    named = ",".join(re.findall(COLUMN_FLAGS, "".join(blocks(page, "sh|bash")))).split(",")
    table = pd.DataFrame(rng.normal(size=(60, 2)), columns=["first", "second"])
    few_valued = {name: rng.integers(3, size=60) for name in [*named, "last"] if name[:1].isalpha()}
    table.assign(**few_valued).to_csv("table.csv", index=False)


def with_stand_ins(args, file, checkpoint, cifar_root):
    replaced = {FILE_FLAGS: file, "--ckpt_path": checkpoint, r"--data\.root": cifar_root}
    return [
        next((value for flag, value in replaced.items() if re.fullmatch(flag, before)), arg)
        for before, arg in zip(["", *args], args, strict=False)
    ]


@pages(commands)
def test_the_commands_on_a_page_run(page, cli, cifar_root, tmp_path, monkeypatch):
    """Stand-ins replace the reader's files, and fits are cut short.

    A command that takes a checkpoint must suit one of the fits above it.
    """
    monkeypatch.chdir(tmp_path)
    write_stand_ins(page)
    fits = []
    for number, args in enumerate(commands(page)):
        brief = ["--trainer.max_steps", 1 + ("--ckpt_path" in args), "--trainer.devices", 1]
        if "--ckpt_path" not in args:
            configs = early_arguments(args[1:])[0].config
            images = any("Image" in config.read_text() for config in configs)
            file, root = "images.npz" if images else "table.csv", Path(f"run{number}")
            args = with_stand_ins(args, file, None, cifar_root)
            quick = [*smaller(configs[-1]), "--trainer.callbacks", "[]", *brief]
            cli(*args, *quick, "--trainer.default_root_dir", root)
            fits.append((file, next(root.rglob("last.ckpt"))))
            continue
        for file, checkpoint in reversed(fits):
            with contextlib.suppress(SystemExit):
                cli(*with_stand_ins(args, file, checkpoint, cifar_root), *brief)
                break
        else:
            pytest.fail(f"No fit above it suits: {shlex.join(args)}")


@pages(lambda page: blocks(page, "yaml"))
def test_the_classes_in_a_pages_yaml_exist(page):
    for block in blocks(page, "yaml"):
        for path in class_paths(yaml.safe_load(block)):
            assert callable(pkgutil.resolve_name(path))


@pages(lambda page: True)
def test_the_files_that_a_page_names_exist(page):
    text = page.read_text()
    links = [page.parent / link for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    configs = [ROOT / name for name in re.findall(r"configs/[a-z0-9_/]+\.yaml", text)]
    scripts = [ROOT / f"benchmarks/{name}.py" for name in re.findall(r"benchmarks\.(\w+)", text)]
    assert [path for path in links + configs + scripts if not path.exists()] == []


def test_the_api_reference_is_up_to_date():
    written = runpy.run_path(ROOT / "docs/make_api.py")["page"]()
    assert (ROOT / "docs/api.md").read_text("utf-8") == written, "Run: make api"

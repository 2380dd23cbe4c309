"""An output has the format of its name, and replaces nothing that it should not."""

import locale
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from filelock import FileLock

import lit_pso
from datamodules import Table
from lit_pso.cli.output import say_metrics
from lit_pso.io.checkpoint import read
from lit_pso.io.files import exists
from lit_pso.io.permissions import keep_as_private
from lit_pso.io.tables.writing import side_by_side, table_writer
from lit_pso.modules import PSO, Density
from lit_pso.pso import Gaussian
from lit_pso.training import make_trainer
from tests.processes import Process, command

READERS = {
    "o.csv.gz": pd.read_csv,
    "o.tsv": pd.read_table,
    "o.parquet": pd.read_parquet,
    "o.xlsx": pd.read_excel,
    "o.json": pd.read_json,
    "o.jsonl": lambda path: pd.read_json(path, lines=True),
    "o.npy": np.load,
    "o.npz": lambda path: dict(np.load(path))["X"],
}
SHORT = "--model.down", "Gaussian", "--trainer.max_steps", 2


@pytest.mark.parametrize("name", READERS)
def test_pieces_are_written_in_the_format_of_the_name(name, tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(9, 2)), columns=["a", "b"])
    with table_writer(tmp_path / name) as write:
        write(frame[:4])
        write(frame[4:])
    np.testing.assert_allclose(READERS[name](tmp_path / name), frame, atol=1e-14)


@pytest.mark.parametrize(("name", "disarmed"), [("o.csv", "'"), ("o.xlsx", "")])
def test_kept_columns_have_their_own_headers_and_stay_text(name, disarmed, tmp_path):
    labels = pd.DataFrame({"label": ["m²", "=1+\n1"]})
    with table_writer(tmp_path / name) as write:
        write(side_by_side(labels, labels))
    written = (pd.read_csv if disarmed else pd.read_excel)(tmp_path / name).to_dict("list")
    assert list(written) == ["input_label", "label"]
    assert written["input_label"] == written["label"] == ["m²", f"{disarmed}=1+\n1"]


def test_only_text_that_a_spreadsheet_would_run_is_changed(tmp_path):
    plain = ["-5 (est.)", "+1 (555) 010-99", "- it's fine!", "@home & away", "--", "=", "a=f(x)"]
    runs = ["=A1", "+SUM (A1)", "-1+LOG10(2)", "@cmd|'x'!A0", "-[b.xlsx]S!A1", " =1"]
    with table_writer(tmp_path / "o.csv") as write:
        write(pd.DataFrame({"note": plain + runs}))
    assert list(pd.read_csv(tmp_path / "o.csv").note) == plain + [f"'{text}" for text in runs]


@pytest.fixture
def predict(best, table):
    return "predict", "--ckpt_path", best, "--input", table, "--output"


def test_no_checkpoint_and_no_input_is_replaced(cli_error, predict, best, table, tmp_path):
    shutil.copy(best, disguised := tmp_path / "model.csv")
    (link := tmp_path / "link.csv").symlink_to(table)
    assert "a checkpoint" in cli_error(*predict, disguised)
    assert "one of the inputs" in cli_error("sample", "--ckpt_path", best, "--output", link)
    assert "that format is not written" in cli_error(*predict, tmp_path / "o.xls")
    assert disguised.read_bytes() == best.read_bytes()


def test_only_our_own_unchanged_output_is_replaced(cli, cli_error, predict, run, table, tmp_path):
    shutil.copy(table, other := tmp_path / "other.csv")
    pd.DataFrame({"a": [1]}).to_excel(book := tmp_path / "book.xlsx")
    shutil.copy(run / "config.yaml", config := tmp_path / "config.yaml")
    test = "test", *predict[1:3], "--output"
    for args, path in (predict, other), (predict, book), (test, config):
        before = path.read_bytes()
        assert "--overwrite true" in cli_error(*args, path)
        assert path.read_bytes() == before
    cli(*predict, other, "--overwrite", "true")
    cli(*predict, other, "--keep", "[id]")
    assert list(pd.read_csv(other))[:2] == ["id", "log_density"]
    other.write_text(other.read_text().replace("00001", "mine!"))
    assert "--overwrite true" in cli_error(*predict, other)


@pytest.mark.parametrize(
    ("file", "above", "expected"),
    [(0o644, 0o755, 0o755), (0o600, 0o755, 0o700), (0o640, 0o755, 0o700), (0o644, 0o750, 0o700)],
)
def test_a_folder_is_closed_unless_all_can_read_its_source(file, above, expected, tmp_path):
    (data := tmp_path / "data").mkdir()
    (folder := tmp_path / "run").mkdir()
    (source := data / "t.csv").touch()
    for given in (source, data):
        for path, mode in (source, file), (data, above), (folder, 0o755):
            path.chmod(mode)
        keep_as_private(folder, [given])
        assert folder.stat().st_mode & 0o777 == expected


def test_a_link_and_a_pipe_are_written_through(cli, predict, tmp_path):
    (link := tmp_path / "link.parquet").symlink_to(target := tmp_path / "target")
    cli(*predict, link)
    assert link.is_symlink()
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        piped = pool.submit(pd.read_csv, pipe)
        cli(*predict, pipe)
    assert pipe.is_fifo()
    np.testing.assert_allclose(piped.result(), pd.read_parquet(target), rtol=1e-6)


def test_a_run_is_as_private_as_its_file_and_is_held(cli, cli_error, fit_args, table, tmp_path):
    shutil.copy(table, private := tmp_path / "private.csv")
    private.chmod(0o600)
    cli(*fit_args(tmp_path, *SHORT, "--data.path", private))
    folder = tmp_path / "density/version_0"
    assert folder.stat().st_mode & 0o077 == 0
    with FileLock(folder / ".lock"):
        assert "Another fit" in cli_error("fit", "--ckpt_path", folder / "checkpoints/last.ckpt")


def test_a_run_from_python_is_as_private_as_its_file(table, tmp_path):
    shutil.copy(table, private := tmp_path / "private.csv")
    private.chmod(0o600)
    trainer = make_trainer(tmp_path / "run", max_steps=1, enable_progress_bar=False)
    trainer.fit(PSO(down=Gaussian), Table(private))
    assert (tmp_path / "run").stat().st_mode & 0o077 == 0


def test_a_run_can_live_at_an_address(cli, fit_args, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli(*fit_args("memory://bucket/runs", *SHORT))
    last = "memory://bucket/runs/density/version_0/checkpoints/last.ckpt"
    cli("fit", "--ckpt_path", last, "--trainer.max_steps", 4)
    assert read(last)["global_step"] == 4
    assert not exists("memory://bucket/runs/density/version_1")
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = {
        "JOB_NAME": "fit",
        "JOB_ID": "1",
        "NTASKS": "1",
        "PROCID": "0",
        "LOCALID": "0",
        "NODEID": "0",
    }
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", value)


def test_slurms_signal_and_stray_checkpoints_do_not_reach_predict(
    cli, predict, slurm, tmp_path, monkeypatch
):
    (stray := tmp_path / "hpc_ckpt_1.ckpt").write_text("of another model")
    cli(*predict, "o.csv")
    monkeypatch.setattr(
        Density, "on_predict_batch_end", lambda *_: signal.raise_signal(signal.SIGUSR1)
    )
    with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR1)):
        cli(*predict, "cut.csv")
    assert {path.name for path in tmp_path.iterdir()} == {stray.name, "o.csv"}


def test_slurm_tasks_that_would_each_fit_alone_are_refused(cli_error, fit_args, slurm, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "2")
    monkeypatch.setenv("SLURM_NTASKS_PER_NODE", "2")
    assert "SLURM runs 2 tasks" in cli_error(*fit_args("runs"))


def test_a_config_is_utf8_in_any_locale_and_names_are_not_numbers(tmp_path):
    frame = pd.DataFrame(
        np.random.default_rng(0).normal(size=(30, 4)), columns=["é", "a", "b", "01"]
    )
    frame.to_csv(tmp_path / "t.csv", index=False)
    config = "base: gp_regression.yaml\ndata: {init_args: {exclude: [é]}}\ntrainer: {callbacks: []}"
    (tmp_path / "own.yaml").write_text(config, "utf-8")
    data = "--data.path", tmp_path / "t.csv", "--data.header", "true", "--data.target", "01"
    trainer = "--trainer.default_root_dir", tmp_path, "--trainer.max_steps", 1
    args = "fit", "--config", tmp_path / "own.yaml", *data, *trainer
    output = Process(tmp_path / "log", in_c_locale, *args).finish()
    schema = lit_pso.load(next(tmp_path.rglob("best.ckpt"))).schema
    assert (schema.feature_names, schema.targets[0].name) == (["a", "b"], "01")
    assert "the mean: log_likelihood" in output
    assert "a linear model: log_likelihood" in output


def in_c_locale(*args):
    locale.setlocale(locale.LC_ALL, "C")
    command(*args)


def test_a_small_figure_is_not_printed_as_zero(capsys):
    say_metrics({"val/rmse": 1e-6})
    assert capsys.readouterr().out.split() == ["val/rmse", "1e-06"]

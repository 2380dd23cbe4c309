"""What a command prints, and where it may write."""

import os
import sys
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_only

from lit_pso.cli.command import Command
from lit_pso.core.errors import UserError
from lit_pso.modules.verdict import Verdict

say = rank_zero_only(print)


def say_metrics(metrics: dict[str, float]) -> None:
    """Print figures in a column."""
    for name, value in metrics.items():
        say(f"  {name:<{max(map(len, metrics))}}  {_shown(value)}")


def say_verdict(verdict: Verdict) -> None:
    """Print the baselines and the notes. The model has logged its doubts."""
    if verdict.baselines:
        say("Baselines on the same rows:")
    for name, metrics in verdict.baselines.items():
        figures = ", ".join(f"{key} {_shown(value).strip()}" for key, value in metrics.items())
        say(f"  {name}: {figures}")
    for note in verdict.notes:
        say(note)


def _shown(value: float) -> str:
    """With four decimals, unless that would hide the figure or drown it."""
    return f"{value: .4f}" if value == 0 or 0.01 <= abs(value) < 1e7 else f"{value: .4g}"


def report_written(what: str, output: Path) -> None:
    """Say what was written, but never into the stream that holds it."""
    say(f"Wrote {what} to {output}.", file=sys.stdout if output.is_file() else sys.stderr)


def checked_output(command: Command, *inputs: Path | None) -> Path:
    """The file to write, which must be no checkpoint and nothing that the command reads."""
    output: Path | None = command.config.output
    if output is None:
        raise UserError("Name the file to write with --output FILE.")
    if output.is_dir():
        raise UserError(f"--output {output} is a folder. Name a file.")
    if not output.is_file():
        return output
    data = command.settings.get("data"), command.stored_config().get("data")
    read = filter(None, [command.ckpt_path, *inputs, *command.configs, *_texts(data)])
    if any(os.path.exists(name) and output.samefile(name) for name in read):  # noqa: PTH110
        raise UserError(
            f"--output {output} would overwrite one of the inputs. Choose another name."
        )
    if _is_checkpoint(output):
        raise UserError(f"--output {output} would overwrite a checkpoint. Choose another name.")
    return output


def _texts(specs: tuple[dict[str, Any] | None, ...]) -> Iterator[str]:
    for spec in filter(None, specs):
        yield from (value for value in spec.get("init_args", {}).values() if isinstance(value, str))


def _is_checkpoint(path: Path) -> bool:
    """Whether torch wrote it, whatever its name; or whether it has a checkpoint's name."""
    with suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(path) as archive:
        return any(name.endswith("/data.pkl") for name in archive.namelist())
    return path.resolve().suffix == ".ckpt"

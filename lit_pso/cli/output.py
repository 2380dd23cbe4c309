"""What a command prints, and where it may write."""

import os
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities import rank_zero_only

from lit_pso.cli.command import Command
from lit_pso.core.errors import UserError
from lit_pso.io.receipts import has_receipt, write_receipt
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


def add_output_arguments(parser: LightningArgumentParser, what: str) -> None:
    """Add --output, with its help, and --overwrite."""
    parser.add_argument("--output", type=Path | None, help=what)
    parser.add_argument(
        "--overwrite",
        type=bool,
        default=False,
        help="Let --output replace a file that is not an earlier output.",
    )


def checked_output(command: Command, *inputs: Path | None) -> Path:
    """The file to write. One that exists must be empty or our own output, unless --overwrite.

    A checkpoint, and whatever the command reads, is never replaced.
    """
    output: Path | None = command.config.output
    if output is None:
        raise UserError("Name the file to write with --output FILE.")
    if output.is_dir():
        raise UserError(f"--output {output} is a folder. Name a file.")
    if not output.is_file():
        return output
    if any(map(output.samefile, files_read(command, *inputs, *command.configs))):
        raise UserError(
            f"--output {output} would overwrite one of the inputs. Choose another name."
        )
    if _is_checkpoint(output):
        raise UserError(f"--output {output} would overwrite a checkpoint. Choose another name.")
    if output.stat().st_size and not command.config.overwrite and not has_receipt(output):
        raise UserError(
            f"--output {output} exists, and is not an earlier output as we wrote it. Choose "
            "another name, or pass --overwrite true to replace it."
        )
    return output


@rank_zero_only
def report_written(what: str, output: Path) -> None:
    """Keep a receipt, and say what was written, but never into the stream that holds it."""
    if output.is_file():
        write_receipt(output)
    print(f"Wrote {what} to {output}.", file=sys.stdout if output.is_file() else sys.stderr)


def files_read(command: Command, *others: Path | None) -> list[Path]:
    """Those that exist of the command's checkpoint, its data's files and folders, and others."""
    specs = command.settings.get("data"), command.checkpoint and command.stored_config().get("data")
    values = [value for spec in specs if spec for value in spec.get("init_args", {}).values()]
    names = [os.path.expanduser(value) for value in values if isinstance(value, str)]  # noqa: PTH111
    named = filter(None, [command.source, *names, *others])
    return [Path(name) for name in named if os.path.exists(name)]  # noqa: PTH110


def _is_checkpoint(path: Path) -> bool:
    """Whether torch wrote it, whatever its name; or whether it has a checkpoint's name."""
    with suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(path) as archive:
        return any(name.endswith("/data.pkl") for name in archive.namelist())
    return path.resolve().suffix == ".ckpt"

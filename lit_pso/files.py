"""Writing a file whole or not at all."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lit_pso.errors import UserError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a scratch path to write to, which takes the place of `path` if the block succeeds."""
    scratch = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            with scratch.open("r+b") as file:
                os.fsync(file)  # Or a crash of the machine could leave the name and lose the bytes.
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise write_error(path, error) from error


def remove_scraps(path: Path) -> None:
    """Delete the scratch files for `path` that killed processes left behind."""
    try:
        for scratch in path.parent.glob(f".[0-9]*.{glob.escape(path.name)}"):
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise write_error(path, error) from error


def write_error(path: Path, error: OSError) -> UserError:
    """The error for a full disk, or a place that cannot be written to."""
    return UserError(
        f"Cannot write {path}: {error.strerror or error}. Make room or choose another place; "
        "what was written earlier is unchanged."
    )

"""Writing a file whole or not at all, on this machine or at an fsspec address."""

import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from fsspec.core import url_to_fs

from lit_pso.core.errors import UserError

Place = Path | str  # Text is an address such as s3://bucket/runs, which Path would mangle.


def place(name: Place, *parts: str) -> Place:
    """A path, or an address, with more parts after it."""
    if "://" in str(name):
        return "/".join([str(name).rstrip("/"), *parts])
    return Path(name, *parts)


def exists(name: Place) -> bool:
    """Whether there is such a file or folder."""
    filesystem, path = url_to_fs(str(name))
    return bool(filesystem.exists(path))


def opened(name: Place, mode: str) -> IO[bytes]:
    """A file, for reading or writing bytes."""
    if isinstance(name := place(name), Path):
        return name.open(mode)
    filesystem, path = url_to_fs(name)
    if "w" in mode:
        filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
    return filesystem.open(path, mode)


@contextmanager
def replacing(name: Place) -> Iterator[Path]:
    """Give a scratch path to write to, which takes the place of `name` if the block succeeds.

    A link's target is replaced. A pipe, a device or an address gets a copy of the finished file.
    """
    try:
        name = place(name)
        ordinary = isinstance(name, Path) and (name.is_file() or not name.exists())
        with _renamed(Path(name).resolve()) if ordinary else _copied(name) as scratch:
            yield scratch
    except OSError as error:
        raise write_error(name, error) from error


@contextmanager
def _renamed(path: Path) -> Iterator[Path]:
    scratch = path.with_name(f".{os.getpid()}.{path.name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file)  # Or a crash of the machine could leave the name and lose the bytes.
        if path.exists():
            shutil.copymode(path, scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def _copied(name: Place) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield (scratch := Path(folder, Path(name).name))
        with scratch.open("rb") as source, opened(name, "wb") as target:
            shutil.copyfileobj(source, target)


def remove_scraps(path: Place) -> None:
    """Delete the scratch files for `path` that killed processes left behind."""
    try:
        for scratch in Path(path).parent.glob(f".[0-9]*.{glob.escape(Path(path).name)}"):
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise write_error(path, error) from error


def write_error(path: Place, error: OSError) -> UserError:
    """The error for a full disk, or a place that cannot be written to."""
    return UserError(
        f"Cannot write {path}: {error.strerror or error}. Make room or choose another place; "
        "what was written earlier is unchanged."
    )

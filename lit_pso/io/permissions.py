"""Keeping what is learnt from a private file as private as the file."""

import itertools
import stat
from collections.abc import Iterable
from pathlib import Path

from lit_pso.io.files import Place, write_error

_READ = stat.S_IRGRP | stat.S_IROTH
_ENTER = stat.S_IXGRP | stat.S_IXOTH


def keep_as_private(folder: Place, sources: Iterable[Path]) -> None:
    """Close a folder to all but its owner, unless every user can read all of the sources."""
    if isinstance(folder, Path) and not all(_is_public(source, folder) for source in sources):
        try:
            folder.chmod(stat.S_IRWXU)
        except OSError as error:
            raise write_error(folder, error) from error


def _is_public(source: Path, folder: Path) -> bool:
    """The folders above both have no say, since they shut the same users out of each."""
    source = source.resolve()
    above = set(source.parents) - set(folder.resolve().parents)
    within = filter(Path.exists, itertools.chain([source], source.rglob("*")))
    return all(_allows(path, _ENTER) for path in above) and all(
        _allows(path, _ENTER if path.is_dir() else _READ) for path in within
    )


def _allows(path: Path, bits: int) -> bool:
    return path.stat().st_mode & bits == bits

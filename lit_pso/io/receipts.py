"""Knowing our own outputs again, so that a command replaces them and nothing else.

An output cannot say who wrote it, since draws look just like the user's own table. So each one
leaves a receipt in the user's cache folder: a hash of its content, under a hash of its path.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import pooch


def write_receipt(output: Path) -> None:
    """Note that we wrote a file. If the cache cannot be written, it will count as the user's."""
    with suppress(OSError):
        receipt = _receipt(output)
        receipt.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        receipt.write_bytes(_digest(output))


def has_receipt(output: Path) -> bool:
    """Whether we wrote this file in this place, and nobody has changed it since."""
    try:
        return _receipt(output).read_bytes() == _digest(output)
    except OSError:
        return False


def _receipt(output: Path) -> Path:
    name = hashlib.sha256(os.fsencode(output.resolve())).hexdigest()
    return Path(pooch.os_cache("lit_pso"), "outputs", name)


def _digest(output: Path) -> bytes:
    with output.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()

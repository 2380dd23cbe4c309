"""CIFAR-10 and CIFAR-100 (Krizhevsky, Nair and Hinton), from either published layout."""

import pickle
import tarfile
import tempfile
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pooch
import torch
from filelock import FileLock

from datamodules.labelled_images import LabelledImages
from lit_pso.core.errors import UserError
from lit_pso.io.images import Pictures

_PIXELS = 3 * 32 * 32  # The red, green and blue planes.


class _CIFAR(LabelledImages):
    """50,000 training images, some kept for validation, and the 10,000 test images.

    Args:
        root: A folder holding the unpacked binary version, or the Python one that torchvision
            keeps. With neither, the data is downloaded into it.
        url: Where the binary version's archive is, if not at its authors' address.
        checksum: The archive's hash, if it is not the published one.
    """

    _archive: ClassVar[str]
    _md5: ClassVar[str]
    _binary: ClassVar[str]
    _pickled: ClassVar[str]
    _train: ClassVar[list[str]]
    _test: ClassVar[str]
    # A binary record starts with this many labels, of which the last is used.
    _label_bytes: ClassVar[int]
    _label_key: ClassVar[str]

    def __init__(
        self,
        root: Path = Path("data"),
        url: str | None = None,
        checksum: str | None = None,
        val_fraction: float = 0.1,
        rows: int | None = None,
        batch_size: int = 64,
        eval_batch_size: int = 250,
        seed: int = 0,
    ) -> None:
        super().__init__(val_fraction, 0.0, rows, batch_size, eval_batch_size, seed)
        self.root = self.locate("root", root)
        self.url = url or f"https://www.cs.toronto.edu/~kriz/{self._archive}"
        self.checksum = checksum or f"md5:{self._md5}"

    @abstractmethod
    def _classes(self) -> Sequence[str]:
        """The names of the labels."""

    def read(self) -> Pictures:
        return self._read(self._train)

    def read_test(self) -> Pictures:
        return self._read([self._test])

    def _file(self, name: str) -> Path:
        if not (self.root / self._binary).is_dir() and not (self.root / self._pickled).is_dir():
            self._download()
        if (self.root / self._binary).is_dir():
            return self.root / self._binary / f"{name}.bin"
        return self.root / self._pickled / name

    def _read(self, names: list[str]) -> Pictures:
        files, classes = [self._file(name) for name in names], self._classes()
        batches = [self._records(file) for file in files]
        # A file cut at the end of a record shows only in its length, beside the others'.
        most = max(map(len, batches))
        if names == [self._test] and self._train[1:]:
            most = len(self._records(self._file(self._train[0])))
        for file, batch in zip(files, batches, strict=True):
            if not len(batch) or batch[:, 0].max() >= len(classes):
                raise _damaged(file, f"it is empty, or has a label above {len(classes) - 1}")
            if len(batch) < most:
                raise _damaged(file, f"it holds {len(batch):,} images, and the others {most:,}")
        records = np.concatenate(batches)
        pixels = torch.from_numpy(records[:, 1:].reshape(-1, 3, 32, 32).copy())
        return Pictures(pixels, [classes[label] for label in records[:, 0]], None)

    def _records(self, file: Path) -> np.ndarray:
        """A batch file's images, as rows of a label and the pixels."""
        with _reading(file):
            if file.suffix == ".bin":
                records = np.fromfile(file, np.uint8).reshape(-1, self._label_bytes + _PIXELS)
                return records[:, -1 - _PIXELS :]
            batch = _unpickled(file)
            labels = np.array(batch[self._label_key], np.uint8)
            return np.column_stack([labels, batch["data"].reshape(len(labels), _PIXELS)])

    def _download(self) -> None:
        """One process fetches and unpacks aside, then renames, while the others wait."""
        name = type(self).__name__.lower()
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            with (
                FileLock(self.root / f".{name}.lock"),
                tempfile.TemporaryDirectory(prefix=f".{name}-", dir=self.root) as scratch,
            ):
                if (self.root / self._binary).is_dir():
                    return
                archive = pooch.retrieve(self.url, self.checksum, path=scratch, progressbar=True)
                with tarfile.open(archive) as tar:
                    _unpack(tar, Path(scratch, self._binary))
                Path(scratch, self._binary).rename(self.root / self._binary)
        except (OSError, ValueError, tarfile.TarError) as error:
            raise UserError(
                f"{self.root} holds neither {self._binary} nor {self._pickled}, and downloading "
                f"{self.url} failed: {error}\nTry again, or unpack that archive there, or change "
                "--data.root."
            ) from error


class CIFAR10(_CIFAR):
    """CIFAR-10, from the folder cifar-10-batches-bin or cifar-10-batches-py under `root`."""

    _archive, _md5 = "cifar-10-binary.tar.gz", "c32a1d4ab5d03f1284b67883e8d87530"
    _binary, _pickled = "cifar-10-batches-bin", "cifar-10-batches-py"
    _train, _test = [f"data_batch_{i}" for i in range(1, 6)], "test_batch"
    _label_bytes, _label_key = 1, "labels"

    def _classes(self) -> Sequence[str]:
        return "airplane automobile bird cat deer dog frog horse ship truck".split()  # noqa: SIM905


class CIFAR100(_CIFAR):
    """CIFAR-100's fine labels, from cifar-100-binary or cifar-100-python under `root`."""

    _archive, _md5 = "cifar-100-binary.tar.gz", "03b5dce01913d631647c71ecec9e9cb8"
    _binary, _pickled = "cifar-100-binary", "cifar-100-python"
    _train, _test = ["train"], "test"
    _label_bytes, _label_key = 2, "fine_labels"

    def _classes(self) -> Sequence[str]:
        train = self._file("train")
        file = train.with_name("fine_label_names.txt" if train.suffix else "meta")
        with _reading(file):
            return file.read_text().split() if file.suffix else _unpickled(file)["fine_label_names"]


class _ArrayUnpickler(pickle.Unpickler):
    """Builds numpy arrays and plain data, and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if module in ("numpy.core.multiarray", "numpy._core.multiarray") and name == "_reconstruct":
            return np.empty(0).__reduce__()[0]
        if module == "numpy" and name in ("ndarray", "dtype"):
            return getattr(np, name)
        if (module, name) == ("_codecs", "encode"):
            return str.encode
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def _unpack(tar: tarfile.TarFile, folder: Path) -> None:
    """Copy the plain files of an archive's folder of the same name, and nothing else."""
    for member in tar:
        if member.isfile() and Path(member.name).parent == Path(folder.name):
            folder.mkdir(exist_ok=True)
            if content := tar.extractfile(member):
                (folder / Path(member.name).name).write_bytes(content.read())


def _unpickled(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        content = _ArrayUnpickler(stream, encoding="latin1").load()
    return {k.decode() if isinstance(k, bytes) else k: v for k, v in content.items()}


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    """Turn whatever goes wrong in reading a file into an error that names it."""
    try:
        yield
    except OSError as error:
        raise _damaged(file, str(error.strerror)) from error
    except pickle.UnpicklingError as error:
        raise _damaged(file, str(error)) from error
    except (ValueError, EOFError, LookupError, AttributeError, TypeError, OverflowError) as error:
        raise _damaged(file, "it does not have the published layout") from error


def _damaged(file: Path, cause: str) -> UserError:
    return UserError(
        f"{file} is missing, truncated or corrupt: {cause}. Delete its folder to fetch it anew."
    )

"""CIFAR-10 (Krizhevsky, Nair and Hinton), from either of its published layouts."""

import pickle
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pooch
import torch
from filelock import FileLock

from datamodules.labelled_images import LabelledImages
from lit_pso.data.images import Pictures
from lit_pso.errors import UserError

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")

_BINARY, _PICKLED = "cifar-10-batches-bin", "cifar-10-batches-py"
_TRAIN, _TEST = [f"data_batch_{i}" for i in range(1, 6)], ["test_batch"]
_RECORD = 1 + 3 * 32 * 32  # A label, then the red, green and blue planes.


class CIFAR10(LabelledImages):
    """50,000 training images, some kept for validation, and the 10,000 test images.

    Args:
        root: A folder holding cifar-10-batches-bin, or torchvision's cifar-10-batches-py. With
            neither, the data is downloaded into it.
        url: Where the binary version's archive is.
        checksum: The archive's hash.
    """

    def __init__(
        self,
        root: Path = Path("data"),
        url: str = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        checksum: str = "md5:c32a1d4ab5d03f1284b67883e8d87530",
        val_fraction: float = 0.1,
        rows: int | None = None,
        batch_size: int = 64,
        eval_batch_size: int = 250,
        seed: int = 0,
    ) -> None:
        super().__init__(val_fraction, 0.0, rows, batch_size, eval_batch_size, seed)
        self.root, self.url, self.checksum = self.locate("root", root), url, checksum

    def read(self) -> Pictures:
        return self._read(_TRAIN)

    def read_test(self) -> Pictures:
        return self._read(_TEST)

    def _read(self, names: list[str]) -> Pictures:
        if not (self.root / _BINARY).is_dir() and not (self.root / _PICKLED).is_dir():
            self._download()
        if (self.root / _BINARY).is_dir():
            files = [self.root / _BINARY / f"{name}.bin" for name in names]
        else:
            files = [self.root / _PICKLED / name for name in names]
        batches = [_records(file) for file in files]
        # A file cut at the end of a record shows only in its length, beside the others'.
        first = len(_records(files[0].with_stem(_TRAIN[0]))) if names == _TEST else 0
        for file, batch in zip(files, batches, strict=True):
            if len(batch) < (most := max(first, *map(len, batches))):
                raise _damaged(file, f"it holds {len(batch):,} images, and the others {most:,}")
        records = np.concatenate(batches)
        pixels = torch.from_numpy(records[:, 1:].reshape(-1, 3, 32, 32).copy())
        return Pictures(pixels, [CLASSES[label] for label in records[:, 0]], None)

    def _download(self) -> None:
        """One process fetches and unpacks aside, then renames, while the others wait."""
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            with (
                FileLock(self.root / ".cifar10.lock"),
                tempfile.TemporaryDirectory(prefix=".cifar10-", dir=self.root) as scratch,
            ):
                if (self.root / _BINARY).is_dir():
                    return
                archive = pooch.retrieve(self.url, self.checksum, path=scratch, progressbar=True)
                with tarfile.open(archive) as tar:
                    tar.extractall(scratch, filter="data")
                Path(scratch, _BINARY).rename(self.root / _BINARY)
        except (OSError, ValueError, tarfile.TarError) as error:
            raise UserError(
                f"{self.root} holds neither {_BINARY} nor {_PICKLED}, and downloading {self.url} "
                f"failed: {error}\nTry again, or unpack that archive there, or change --data.root."
            ) from error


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


def _records(file: Path) -> np.ndarray:
    """A batch file's images, as rows of the binary layout."""
    try:
        if file.suffix == ".bin":
            records = np.fromfile(file, np.uint8).reshape(-1, _RECORD)
        else:
            with file.open("rb") as stream:
                batch = _ArrayUnpickler(stream, encoding="latin1").load()
            batch = {k.decode() if isinstance(k, bytes) else k: v for k, v in batch.items()}
            labels = np.array(batch["labels"], np.uint8)
            records = np.column_stack([labels, batch["data"].reshape(len(labels), _RECORD - 1)])
    except OSError as error:
        raise _damaged(file, str(error.strerror)) from error
    except pickle.UnpicklingError as error:
        raise _damaged(file, str(error)) from error
    except (ValueError, EOFError, LookupError, AttributeError, TypeError, OverflowError) as error:
        raise _damaged(file, "it is not a whole number of images") from error
    if not len(records) or records[:, 0].max() >= len(CLASSES):
        raise _damaged(file, "it is empty, or has a label above 9")
    return records


def _damaged(file: Path, cause: str) -> UserError:
    return UserError(
        f"{file} is missing, truncated or corrupt: {cause}. Delete its folder to fetch it anew."
    )

"""Reading a user's images: an npz file, or a folder of image files."""

import logging
import math
import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from lit_pso.core.errors import UserError

MAX_SIDE = 256
_USUAL_SIDE, _BYTES = 224, 2**31  # Images of mixed sizes shrink to this side, or to fit in so much.
# Pillow knows these formats by their first bytes, but needs another program to decode them.
_NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}

log = logging.getLogger(__name__)


class Pictures(NamedTuple):
    """Images as (N, channels, height, width) bytes, with their labels and file names if any."""

    pixels: Tensor
    labels: list[str] | None
    files: list[str] | None


def read_images(path: Path, shape: Sequence[int] = (), side: int | None = None) -> Pictures:
    """Read an npz file's `X` and `y`, or the images under a folder, labelled by their subfolders.

    A folder's images are resized, one at a time, if their sizes differ or are above the limit.

    Args:
        path: The file or the folder.
        shape: The (channels, height, width) that a fitted model needs.
        side: Without a shape, the side of the square to which a folder's images are resized.
    """
    if not path.exists():
        raise UserError(f"No file or folder {path}.")
    pictures = _archive(path) if path.suffix.lower() == ".npz" else _files(path, shape, side)
    found = list(pictures.pixels.shape[1:])
    if shape and found != list(shape):
        raise UserError(
            f"The images in {path} have (channels, height, width) {found}, and the model's have "
            f"{list(shape)}. Resize them first."
        )
    return pictures


@contextmanager
def opened_image(path: Path) -> Iterator[Image.Image]:
    """An image. Given a name, Pillow maps the file, and scrambles a TIFF that is on its side."""
    with path.open("rb") as file, Image.open(file) as image:
        yield image


def as_shown(image: Image.Image) -> Image.Image:
    """An image as a viewer shows it: upright, and white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if not image.has_transparency_data:
        return image
    if image.mode.startswith("I"):  # Compositing would cut 16 bits down to 8.
        pixels = np.asarray(image)
        return Image.fromarray(np.where(pixels == image.info["transparency"], 2**16 - 1, pixels))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def _check_size(source: Path, *sides: int) -> None:
    if max(sides) > MAX_SIDE:
        raise UserError(f"{source} has a side of {max(sides)} pixels, and the limit is {MAX_SIDE}.")


def _archive(path: Path) -> Pictures:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            x, y = archive["X"], archive.get("y")
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"Cannot read the images `X` in {path}: {error}") from error
    x = x[:, None] if x.ndim == 3 else x
    if x.ndim == 4 and x.shape[3] in (1, 3) and x.shape[1] not in (1, 3):
        x = x.transpose(0, 3, 1, 2)
    if x.ndim != 4 or x.shape[1] not in (1, 3) or x.dtype.kind not in "biuf" or not x.size:
        raise UserError(
            f"{path}: X has shape {x.shape}. It must hold numbers, as (images, height, width), "
            "with or without an axis of 1 or 3 channels."
        )
    _check_size(path, *x.shape[2:])
    if not (x.min() >= 0 and x.max() <= 255):
        raise UserError(f"{path}: pixels must run from 0 to 1, or 0 to 255, with no NaN.")
    if x.dtype != np.uint8 or x.max() <= 1:
        x = np.rint(x * (255.0 if x.max() <= 1 else 1.0)).astype(np.uint8)
    if y is not None and y.size != len(x):
        raise UserError(f"{path}: y has shape {y.shape}, but needs a label for each of {len(x)}.")
    labels = None if y is None else [label.removesuffix(".0") for label in y.ravel().astype(str)]
    return Pictures(torch.from_numpy(np.ascontiguousarray(x)), labels, None)


def _files(path: Path, shape: Sequence[int], side: int | None) -> Pictures:
    root = path if path.is_dir() else path.parent
    walk = os.walk(path, followlinks=True)
    found = sorted(Path(folder, name) for folder, _, files in walk for name in files) or [path]
    listed = [file.relative_to(root) for file in found]
    visible = [name for name in listed if not any(part.startswith(".") for part in name.parts)]
    if not (names := [name for name in visible if _is_image(root / name)]):
        raise UserError(f"There are no images in {path}. Give an npz file, or a folder of images.")
    if skipped := sorted(set(visible) - set(names)):
        log.warning(
            f"{path}: skipping {len(skipped):,} of {len(visible):,} files, which Pillow does not "
            f"open as images, such as {skipped[0]}."
        )
    sizes = [_size(root / name) for name in names]
    size = (shape[2], shape[1]) if shape else (side, side) if side else _common_size(sizes)
    _check_size(path, *size)
    if resized := sum(own != size for own in sizes):
        log.info(
            f"{path}: scaling {resized:,} images to cover {size[0]} x {size[1]}, and cropping."
        )
    pixels = torch.empty(len(names), 3, size[1], size[0], dtype=torch.uint8)
    for place, name in zip(pixels, names, strict=True):
        place.copy_(torch.from_numpy(_pixels(root / name, size)).permute(2, 0, 1))
    if not (shape and shape[0] == 3) and all((image == image[:1]).all() for image in pixels):
        pixels = pixels[:, :1].contiguous()
    labelled = all(len(name.parts) > 1 for name in names)
    labels = [name.parts[0] for name in names] if labelled else None
    return Pictures(pixels, labels, [name.as_posix() for name in names])


def _is_image(file: Path) -> bool:
    """Whether its name or its content says so. One that is damaged is refused when it is read."""
    named = Image.registered_extensions().get(file.suffix.lower())
    if named in Image.OPEN:
        return named not in _NOT_DECODED
    if not file.is_file():
        return False
    try:
        with opened_image(file) as image:
            return image.format not in _NOT_DECODED
    except (OSError, ValueError, Image.DecompressionBombError):
        return False


def _common_size(sizes: list[tuple[int, int]]) -> tuple[int, int]:
    if len(set(sizes)) == 1 and max(sizes[0]) <= MAX_SIDE:
        return sizes[0]
    affordable = math.isqrt(_BYTES // (3 * len(sizes)))
    side = min(int(np.median(np.min(sizes, 1))), _USUAL_SIDE, affordable)
    return side, side


@contextmanager
def _readable(file: Path) -> Iterator[Image.Image]:
    try:
        with opened_image(file) as image:
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the image {file}: {error}") from error


def _size(file: Path) -> tuple[int, int]:
    """The width and height as shown, from the file's header."""
    with _readable(file) as image:
        on_its_side = image.getexif().get(ExifTags.Base.Orientation, 1) > 4
        turned = on_its_side and image.format != "TIFF"  # Pillow has turned a TIFF already.
        return (image.height, image.width) if turned else image.size


def _pixels(file: Path, size: tuple[int, int]) -> np.ndarray:
    with _readable(file) as image:
        image.draft(None, (2 * max(size), 2 * max(size)))  # A large JPEG is never whole in memory.
        shown = _with_8_bits(as_shown(image), file).convert("RGB")
        return np.array(shown if shown.size == size else ImageOps.fit(shown, size))


def _with_8_bits(image: Image.Image, file: Path) -> Image.Image:
    """Pillow's own conversion would clip a deeper image, and not scale it."""
    if not image.mode.startswith(("I", "F")):
        return image
    white, pixels = 1 if image.mode == "F" else 2**16 - 1, np.asarray(image)
    if not (pixels.min() >= 0 and pixels.max() <= white):
        raise UserError(
            f"{file} has pixels outside 0 to {white}, so it is not known which value is white. "
            "Save it with 8 or 16 bits."
        )
    return Image.fromarray(np.rint(pixels * (255 / white)).astype(np.uint8))

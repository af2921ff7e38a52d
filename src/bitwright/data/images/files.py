"""Opens an image file, of any format that Pillow reads."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from PIL import Image, ImageOps

from bitwright.data.libraries import INSTALL_MEDIA, installed
from bitwright.support.errors import InputError

MAX_PIXELS = 150_000_000  # a little under where Pillow refuses an image as a decompression bomb
HEIF_SUFFIXES = (".heic", ".heif", ".hif")
_AVIF_SUFFIX = ".avif"
_NOT_PICTURES = ("EPS", "WMF", "PDF", "MPEG", "HDF5", "GRIB", "BUFR", "IPTC", "PALM")
"""Formats that Pillow only recognizes, only writes, or hands to another program."""

_PILLOW_SUFFIXES = [
    suffix for suffix, name in Image.registered_extensions().items() if name not in _NOT_PICTURES
]
IMAGE_SUFFIXES = tuple(dict.fromkeys([*_PILLOW_SUFFIXES, _AVIF_SUFFIX, *HEIF_SUFFIXES]))

ImageSource = Path | Image.Image


class UnreadableImageError(InputError):
    """One file is damaged, or is no image."""


@cache
def _formats() -> list[str]:
    """The formats that Pillow may try, with HEIF among them if its plug-in is installed."""
    if installed("pillow_heif"):
        import pillow_heif

        pillow_heif.register_heif_opener()
    return [name for name in Image.ID if name not in _NOT_PICTURES]


def missing_image_library(path: Path) -> str | None:
    """Return the command that installs what this file needs, if that is absent."""
    suffix = path.suffix.lower()
    if suffix in HEIF_SUFFIXES and not installed("pillow_heif"):
        return INSTALL_MEDIA
    if suffix == _AVIF_SUFFIX and "AVIF" not in _formats():
        return "pip install --upgrade pillow"
    return None


@contextmanager
def opened(source: ImageSource) -> Iterator[Image.Image]:
    """Open an image, with only its header read. The block may decode it.

    Raises:
        UnreadableImageError: If opening it or decoding it fails.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            if isinstance(source, Image.Image):
                yield source
                return
            if not source.is_file():  # opening a pipe would wait for ever
                raise FileNotFoundError("there is no such file")
            with Image.open(source, formats=_formats()) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise ValueError(f"it has over {MAX_PIXELS:,} pixels")
                yield image
    except InputError:
        raise
    except Exception as error:  # Pillow's decoders raise nearly anything on a damaged file
        raise UnreadableImageError(f"{source} is not a readable image ({error}).") from error


def upright(image: Image.Image, mode: str) -> Image.Image:
    """Return an image of 8 bits as a viewer shows it, in one of Pillow's modes.

    It is turned as its EXIF says, and laid over white where it is transparent.
    """
    image = ImageOps.exif_transpose(image) or image
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert(mode)

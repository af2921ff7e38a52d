"""A folder or list of images as a pool of samples."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from bitwright.data.labels import encode_labels
from bitwright.data.pictures import Framing, load_picture, picture_input
from bitwright.data.pool import Pool, Unit
from bitwright.data.roles import fixed
from bitwright.errors import InputError
from bitwright.records.batch import Array, Tensors
from bitwright.records.reading import Reading
from bitwright.records.signature import Signature

_PIXEL_MASK = "pixel_mask"


def folder_labels(root: Path, files: Sequence[Path], signature: Signature, reading: Reading) -> Array | None:
    """Sub-folders as classes: by the model's names, by number, or in sorted order if there is one a class."""
    names = [file.parent.name for file in files]
    if any(file.parent == root for file in files) or len(set(names)) < 2:
        return None
    labels = encode_labels(names, reading.class_names)
    if labels.dtype.kind == "U" and any(fixed(spec, -1) == len(set(names)) for spec in signature.outputs):
        return np.unique(names, return_inverse=True)[1]
    return labels


def _fingerprint(images: Sequence[Path | Image.Image], reading: Reading) -> str:
    settings = (
        reading.resize,
        reading.crop,
        reading.letterbox,
        reading.mean,
        reading.std,
        reading.channel_order,
    )
    digest = hashlib.sha256(repr(settings).encode())
    for image in images:
        if isinstance(image, Image.Image):
            digest.update(image.tobytes())
        elif image.is_file():  # reading every file of a large collection would take longer than the job
            digest.update(ascii((image.name, image.stat().st_size)).encode())
    return digest.hexdigest()


def image_pool(
    name: str,
    images: Sequence[Path | Image.Image],
    labels: Array | None,
    signature: Signature,
    reading: Reading,
) -> Pool:
    spec = picture_input(signature)
    if spec is None:
        raise InputError(
            f"{name} holds images, but no input of the model has four axes with 1 or 3 channels. "
            "Give its inputs as arrays, in a .npz."
        )
    others = [other for other in signature.inputs if other is not spec]
    if unfilled := [other.name for other in others if other.name != _PIXEL_MASK]:
        raise InputError(
            f"Images cannot fill the model's input {unfilled[0]!r}. Give all its inputs in a .npz."
        )
    framing, notes = Framing(spec, reading), []
    if spec.dtype.kind == "f" and (reading.mean, reading.std, reading.pixel_scale) == (None, None, None):
        notes.append(
            "Nothing says how the model wants its pixels, so they are RGB from 0 to 1. "
            "If it was trained otherwise, give --mean and --std; --mean 0 says that this is right."
        )

    def fetch(numbers: Sequence[int], quiet: bool = False) -> Iterator[tuple[int, Unit]]:
        faults = []
        for number in numbers:
            try:
                image = load_picture(images[number], framing.mode)
            except InputError as error:
                faults.append(str(error))
                continue
            pixels, label = framing.fit(image), None if labels is None else labels[number : number + 1]
            yield number, Unit({spec.name: pixels}, label, pixels.shape)
        if faults and not quiet:
            notes.append(f"Skipped {len(faults):,} of the images. {faults[0]}")

    def join(units: Sequence[Tensors]) -> Tensors:
        pixels = np.stack([unit[spec.name] for unit in units])
        inputs = {spec.name: framing.normalize(pixels)}
        for mask in others:
            inputs[mask.name] = np.ones(
                [fixed(mask, axis) or pixels.shape[axis] for axis in range(3)], mask.dtype
            )
        return inputs

    tried = [unit.inputs[spec.name].nbytes for _, unit in fetch(range(min(len(images), 4)), quiet=True)]
    sizes, each = np.ones(len(images), np.int64), max(tried, default=0)
    fingerprint = _fingerprint(images, reading)
    return Pool(name, sizes, fingerprint, fetch, join, notes=notes, sample_bytes=each, batch=fixed(spec, 0))

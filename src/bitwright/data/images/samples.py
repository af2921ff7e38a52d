"""A folder or list of images as samples."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from bitwright.data.images.deep import DeepImages
from bitwright.data.images.files import ImageSource, UnreadableImageError, opened, upright
from bitwright.data.images.own_processor import OwnProcessor, own_processor
from bitwright.data.images.preprocessing import Preprocessor, image_input
from bitwright.data.images.processor_config import beyond_options
from bitwright.data.labels import class_numbers, encode_labels
from bitwright.data.media import nearly_all_blank
from bitwright.data.roles import fixed
from bitwright.data.samples import SampleSet, Unit, content_key, file_key
from bitwright.records import Array, DataOptions, Signature, Tensors
from bitwright.support.errors import InputError
from bitwright.support.events import assume

Images = Sequence[ImageSource]
_BLANK_RANGE = 16  # of 255. Values of 12 bits stay under it, if they were scaled as 16


def folder_labels(
    root: Path, files: Sequence[Path], signature: Signature, data_options: DataOptions
) -> Array | None:
    """Sub-folders as classes: by the model's names, by number, or in sorted order if there is one a class."""
    names = [file.parent.name for file in files]
    if any(file.parent == root for file in files) or len(set(names)) < 2:
        return None
    labels = encode_labels(names, data_options.class_names)
    one_each = any(fixed(spec, -1) == len(set(names)) for spec in signature.outputs)
    # Once a folder bears a class's name, the order of the others says nothing.
    if labels.dtype.kind == "U" and one_each and class_numbers(set(names), data_options.class_names) == {}:
        assume("labels", "the sub-folders, as classes in sorted order")
        return np.unique(names, return_inverse=True)[1]
    assume("labels", "the names of the sub-folders")
    return labels


def _fingerprint(images: Images, data_options: DataOptions) -> str:
    geometry = (data_options.resize, data_options.crop, data_options.letterbox)
    digest = hashlib.sha256(
        repr((*geometry, data_options.mean, data_options.std, data_options.channel_order)).encode()
    )
    if data_options.white_level:
        digest.update(repr(data_options.white_level).encode())
    for image in images:
        if isinstance(image, Image.Image):
            digest.update(image.tobytes())
        elif image.is_file():  # reading every file of a large collection would take longer than the job
            digest.update(ascii((image.name, image.stat().st_size)).encode())
    return digest.hexdigest()


def _key(image: Path | Image.Image) -> int:
    if isinstance(image, Image.Image):
        return content_key(repr((image.mode, image.size)).encode() + image.tobytes())
    return file_key(image)


def _own_processor(preprocessor: Preprocessor, data_options: DataOptions) -> OwnProcessor | None:
    """The model's own, unless ours gives the same pixels or the user's options say how."""
    config = data_options.image_processor
    # A model that takes bytes scales them itself, which a library's processor would have done already.
    if preprocessor.spec.dtype.kind == "f":
        own = own_processor(config)
        if own is None:
            preprocessor.check_scaling()
        return own
    beyond = beyond_options(config) if isinstance(config, Mapping) else None
    if beyond:
        raise InputError(
            f"The model takes bytes, which cannot be prepared with {beyond}. "
            "Say how to fit the images with --resize and --crop, or give arrays in a .npz."
        )
    return None


class _Loader:
    """Gives each image of a collection with 8 bits a value, in the model's mode."""

    def __init__(self, images: Images, mode: str, data_options: DataOptions) -> None:
        self._mode = mode
        self._deep = DeepImages(images, data_options.white_level)

    def __call__(self, source: ImageSource) -> Image.Image:
        with opened(source) as image:
            return upright(self._deep.as_bytes(image, source), self._mode)

    def is_blank(self, source: ImageSource) -> bool | None:
        try:
            channels = self(source).split()
        except UnreadableImageError:
            return None
        return all(np.ptp(np.asarray(channel)) <= _BLANK_RANGE for channel in channels)


def image_samples(
    name: str, images: Images, labels: Array | None, signature: Signature, data_options: DataOptions
) -> SampleSet:
    if (spec := image_input(signature)) is None:
        raise InputError(
            f"{name} holds images, but no input of the model has four axes with 1 or 3 channels. "
            "Give its inputs as arrays, in a .npz."
        )
    masks = [other for other in signature.inputs if other is not spec]
    if other := next((mask.name for mask in masks if mask.name != "pixel_mask"), None):
        raise InputError(f"Images cannot fill the model's input {other!r}. Give all its inputs in a .npz.")
    preprocessor = Preprocessor(spec, data_options)
    own = _own_processor(preprocessor, data_options)
    assume("preprocessing", own.name if own else preprocessor.describe())
    load = _Loader(images, preprocessor.mode, data_options)
    if nearly_all_blank(images, load.is_blank):
        raise InputError(
            f"{name} has little but images of almost one colour, which do not show how the model sees. "
            "Give typical images. If these are, check --white-level, or give them as arrays, in a .npz."
        )
    notes: list[str] = []

    def prepared(image: Image.Image) -> dict[str, Array]:
        if own is None:
            return {spec.name: preprocessor.fit(image)}
        made = own(image)
        pixels = made.pop("pixel_values").transpose(1, 2, 0)
        preprocessor.check_size(pixels.shape[:2])
        fitting = [x for x in masks if x.name in made and fixed(x, 1) in (None, len(pixels))]
        return {spec.name: pixels} | {mask.name: made[mask.name].astype(mask.dtype) for mask in fitting}

    def fetch(numbers: Sequence[int], quiet: bool = False) -> Iterator[tuple[int, Unit]]:
        faults = []
        for number in numbers:
            try:
                image = load(images[number])
            except UnreadableImageError as error:
                faults.append(str(error))
                continue
            inputs, label = prepared(image), None if labels is None else labels[number : number + 1]
            yield number, Unit(inputs, label, inputs[spec.name].shape)
        if faults and not quiet:
            notes.append(f"Skipped {len(faults):,} of the images. {faults[0]}")

    def collate(units: Sequence[Tensors]) -> Tensors:
        inputs = {key: np.stack([unit[key] for unit in units]) for key in units[0]}
        pixels = inputs[spec.name]
        inputs[spec.name] = preprocessor.arrange(pixels) if own else preprocessor.normalize(pixels)
        for mask in masks:
            shape = [fixed(mask, at) or pixels.shape[at] for at in range(3)]
            inputs.setdefault(mask.name, np.ones(shape, mask.dtype))
        return inputs

    tried = [unit.inputs[spec.name].nbytes for _, unit in fetch(range(min(len(images), 4)), quiet=True)]
    sizes, each = np.ones(len(images), np.int64), max(tried, default=0)
    fingerprint, keys = _fingerprint(images, data_options), np.fromiter(map(_key, images), np.uint64)
    return SampleSet(sizes, fingerprint, fetch, collate, notes, fixed(spec, 0), each, keys=keys)

"""A folder or list of images as samples."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from bitwright.data.images.annotations import may_detect, read_objects
from bitwright.data.images.deep import DeepImages
from bitwright.data.images.files import (
    ImageSource,
    UnreadableImageError,
    missing_image_library,
    opened,
    upright,
)
from bitwright.data.images.geometry import fitted_objects
from bitwright.data.images.preprocessing import ImagePipeline, image_pipeline
from bitwright.data.labels import class_numbers, encode_labels
from bitwright.data.media import nearly_all_blank, passed_over, readable
from bitwright.data.roles import fixed
from bitwright.data.samples import SampleSet, Unit, content_key, file_key
from bitwright.records import Array, DataOptions, Signature
from bitwright.support.errors import InputError
from bitwright.support.events import assume

Images = Sequence[ImageSource]
Labels = Array | list[Array] | None
"""Each image's class, [images]; or for each image its objects, as `read_objects` gives them."""
# An image is blank if no channel spans more than this, of 255. Values of 12 bits do not, if scaled as 16.
_BLANK_RANGE = 16
# The images that are prepared to learn how large a sample is. By hand.
_MEASURED_IMAGES = 4


def _folder_labels(
    root: Path, files: Sequence[Path], signature: Signature, data_options: DataOptions
) -> Array | None:
    """[images]: sub-folders as classes. By the model's names, by number, or sorted if each class has one."""
    names = [file.parent.name for file in files]
    distinct_names = set(names)
    if any(file.parent == root for file in files) or len(distinct_names) < 2:
        return None
    labels = encode_labels(names, data_options.class_names)
    one_for_each_class = any(fixed(spec, -1) == len(distinct_names) for spec in signature.outputs)
    # Once a folder bears a class's name, the order of the others says nothing.
    any_names_a_class = bool(class_numbers(distinct_names, data_options.class_names))
    if labels.dtype.kind == "U" and one_for_each_class and not any_names_a_class:
        assume("labels", "the sub-folders, as classes in sorted order")
        return np.unique(names, return_inverse=True)[1]
    assume("labels", "the names of the sub-folders")
    return labels


def _fingerprint(images: Images, data_options: DataOptions) -> str:
    geometry = (data_options.resize, data_options.crop, data_options.letterbox)
    colour = (data_options.mean, data_options.std, data_options.channel_order)
    digest = hashlib.sha256(repr(geometry + colour).encode())
    if data_options.white_level:
        digest.update(repr(data_options.white_level).encode())
    for image in images:
        if isinstance(image, Image.Image):
            digest.update(image.tobytes())
        elif image.is_file():  # reading every file of a large collection would take longer than the job
            digest.update(ascii((image.name, image.stat().st_size)).encode())
    return digest.hexdigest()


def _image_key(image: ImageSource) -> int:
    if isinstance(image, Image.Image):
        return content_key(repr((image.mode, image.size)).encode() + image.tobytes())
    return file_key(image)


class _ImageReader:
    """Decodes the images of a collection, and passes them through the pipeline."""

    def __init__(
        self, images: Images, labels: Labels, pipeline: ImagePipeline, white_level: float | None
    ) -> None:
        self._images = images
        self._labels = labels
        self._most_objects = max(1, *map(len, labels)) if isinstance(labels, list) else 0
        self._pipeline = pipeline
        self._pixels_name = pipeline.target.spec.name
        self._deep_images = DeepImages(images, white_level)

    def _decode(self, source: ImageSource) -> Image.Image:
        with opened(source) as image:
            return upright(self._deep_images.as_bytes(image, source), self._pipeline.target.mode)

    def _label(self, number: int, image: Image.Image) -> Array | None:
        if isinstance(self._labels, list):
            return fitted_objects(self._labels[number], image.size, self._pipeline, self._most_objects)
        return None if self._labels is None else self._labels[number : number + 1]

    def is_blank(self, source: ImageSource) -> bool | None:
        try:
            channels = self._decode(source).split()
        except UnreadableImageError:
            return None
        return all(np.ptp(np.asarray(channel)) <= _BLANK_RANGE for channel in channels)

    def fetch(self, numbers: Sequence[int], notes: list[str]) -> Iterator[tuple[int, Unit]]:
        """Yield the images that can be read, and then add a note on the others."""
        faults = []
        for number in numbers:
            try:
                image = self._decode(self._images[number])
            except UnreadableImageError as error:
                faults.append(str(error))
                continue
            inputs = self._pipeline.prepare(image)
            yield number, Unit(inputs, self._label(number, image), bucket=inputs[self._pixels_name].shape)
        if faults:
            notes.append(f"Skipped {len(faults):,} of the images. {faults[0]}")

    def sample_bytes(self) -> int:
        first_numbers = range(min(len(self._images), _MEASURED_IMAGES))
        units = self.fetch(first_numbers, notes=[])
        return max((unit.inputs[self._pixels_name].nbytes for _, unit in units), default=0)


def _image_samples(
    name: str,
    images: Images,
    labels: Labels,
    notes: list[str],
    signature: Signature,
    data_options: DataOptions,
) -> SampleSet:
    pipeline = image_pipeline(name, signature, data_options)
    assume("preprocessing", pipeline.description)
    reader = _ImageReader(images, labels, pipeline, data_options.white_level)
    if nearly_all_blank(images, reader.is_blank):
        raise InputError(
            f"{name} has little but images of almost one colour, which do not show how the model sees. "
            "Give typical images. If these are, check --white-level, or give them as arrays, in a .npz."
        )
    return SampleSet(
        sizes=np.ones(len(images), np.int64),
        sample_bytes=reader.sample_bytes(),
        fingerprint=_fingerprint(images, data_options),
        fetch=lambda numbers: reader.fetch(numbers, notes),
        collate=pipeline.collate,
        notes=notes,
        fixed_batch=fixed(pipeline.target.spec, 0),
        keys=np.fromiter(map(_image_key, images), np.uint64),
    )


def image_list_samples(
    name: str, images: Images, signature: Signature, data_options: DataOptions
) -> SampleSet:
    """Survey a list of images or of their paths, which messages call `name`. They have no labels.

    Raises:
        InputError: If they cannot be prepared for the model, or nearly all are blank.
    """
    notes: list[str] = []
    images = readable(images, missing_image_library, notes)
    return _image_samples(name, images, None, notes, signature, data_options)


def image_folder_samples(
    folder: Path,
    images: Sequence[Path],
    files: Sequence[Path],
    signature: Signature,
    data_options: DataOptions,
) -> SampleSet:
    """Survey the `images` among all the `files` below a folder. Boxes or sub-folders give the labels.

    Raises:
        InputError: If they cannot be prepared for the model, or nearly all are blank.
    """
    notes = passed_over(files, images, "images")
    images = readable(images, missing_image_library, notes)
    labels: Labels = None
    if may_detect(signature):
        labels = read_objects(folder, images, files, data_options, notes)
    if labels is None:
        labels = _folder_labels(folder, images, signature, data_options)
    return _image_samples(str(folder), images, labels, notes, signature, data_options)

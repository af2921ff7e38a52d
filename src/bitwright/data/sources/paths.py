"""Chooses the reader for a file or a folder."""

from pathlib import Path

from bitwright.data.arrays.named import from_files
from bitwright.data.arrays.samples import ArrayReader
from bitwright.data.arrays.tabular import table_samples
from bitwright.data.audio.files import AUDIO_SUFFIXES
from bitwright.data.audio.samples import audio_samples
from bitwright.data.images.files import IMAGE_SUFFIXES
from bitwright.data.images.preprocessing import image_input
from bitwright.data.images.samples import image_folder_samples
from bitwright.data.media import passed_over
from bitwright.data.roles import token_input
from bitwright.data.samples import SampleSet
from bitwright.data.sources.listing import ARRAY_SUFFIXES, TEXT_SUFFIXES, having, list_files, text_files
from bitwright.data.sources.texts import corpus_samples
from bitwright.data.text.documents import open_corpus
from bitwright.data.voice.samples import reads_phonemes
from bitwright.records import DataOptions, Signature
from bitwright.support.errors import InputError
from bitwright.tables.formats import SUFFIXES as TABLE_SUFFIXES

_PICKLE_SUFFIXES = (".pt", ".pth", ".pkl", ".pickle")
_NUMPY_MAGIC = (b"PK", b"\x93NUMPY", b"\x80")
"""How a .npz, a .npy and a pickle begin. The array reader refuses the last by name."""


def _takes_text(signature: Signature, data_options: DataOptions) -> bool:
    tokens = token_input(signature)
    if tokens is None:
        return False
    has_reader = data_options.tokenizer is not None or reads_phonemes(signature, data_options)
    user_expects_text = has_reader or bool(data_options.text_column)
    return user_expects_text or tokens.name == "input_ids"


def _folder_samples(folder: Path, signature: Signature, data_options: DataOptions) -> SampleSet:
    name = str(folder)
    files = list_files(folder)
    archives = having(files, ".npz")
    images = having(files, *IMAGE_SUFFIXES)
    clips = having(files, *AUDIO_SUFFIXES)
    takes_text = _takes_text(signature, data_options)
    images_fit = bool(images and image_input(signature))
    if clips and not archives and not images_fit and not takes_text:
        return audio_samples(name, clips, files, signature, data_options)
    if images and not archives and (images_fit or len(images) == len(files)):
        return image_folder_samples(folder, images, files, signature, data_options)

    arrays = archives or having(files, ".npy")
    if arrays:
        return ArrayReader(signature, data_options).samples(name, lambda: from_files(arrays))
    texts = text_files(files)
    if texts and takes_text:
        return corpus_samples(name, open_corpus(texts, data_options), signature, data_options)
    tables = having(files, *TABLE_SUFFIXES)
    if tables:
        return table_samples(name, tables, signature, data_options)

    sentences = [
        f"{folder} has no samples for this model.",
        *passed_over(files, (), "its inputs"),
        "Fill it with .npz files, images, sound or text.",
    ]
    raise InputError(" ".join(sentences))


def _holds_arrays(path: Path) -> bool:
    """By its suffix, or by its first bytes where the suffix says nothing."""
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        if suffix in (*TABLE_SUFFIXES, *TEXT_SUFFIXES):
            return False
        start = file.read(max(map(len, _NUMPY_MAGIC)))
    return suffix in ARRAY_SUFFIXES or start.startswith(_NUMPY_MAGIC)


def _file_samples(path: Path, signature: Signature, data_options: DataOptions) -> SampleSet:
    name = str(path)
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        raise InputError(f"{path} is one image. Name a folder with a few hundred.")
    if suffix in AUDIO_SUFFIXES:
        raise InputError(f"{path} is one clip. Name a folder with a few hundred.")
    if suffix in _PICKLE_SUFFIXES:
        raise InputError(f"{path} is a pickle, which is never loaded. Save the arrays with numpy.savez.")
    if _holds_arrays(path):
        return ArrayReader(signature, data_options).samples(name, lambda: from_files([path]))
    if _takes_text(signature, data_options) or (suffix in TEXT_SUFFIXES and token_input(signature)):
        return corpus_samples(name, open_corpus([path], data_options), signature, data_options)
    if suffix in (*TABLE_SUFFIXES, ".txt", ".dat", ".data"):
        return table_samples(name, [path], signature, data_options)
    raise InputError(
        f"Cannot tell what {path} holds. Give a .npz, .npy, .txt, .csv, .tsv or .jsonl, or a folder."
    )


def path_samples(path: Path, signature: Signature, data_options: DataOptions) -> SampleSet:
    """Survey a file or a folder with the reader that its content and the model's inputs call for.

    Raises:
        InputError: If it is missing, cannot be read, or holds nothing that fits the model.
    """
    try:
        if path.is_dir():
            return _folder_samples(path, signature, data_options)
        if path.is_file():
            return _file_samples(path, signature, data_options)
        if path.exists():
            raise InputError(f"{path} is a pipe or a device, and the data is read twice. Name a saved file.")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    raise InputError(f"There is no file or folder {path}. Check the path of the data.")

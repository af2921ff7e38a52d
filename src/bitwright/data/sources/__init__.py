"""From whatever the user gave as data to its samples: tells the kind, and calls that kind's reader."""

import os
from pathlib import Path

from bitwright.data.chat.samples import is_for_chats
from bitwright.data.samples import SampleSet
from bitwright.data.sources.chats import samples_for_chat_model
from bitwright.data.sources.listing import having, list_files, sample_files
from bitwright.data.sources.paths import path_samples
from bitwright.data.sources.values import UNNAMED_DATA, value_samples
from bitwright.records import DataOptions, Signature
from bitwright.support.scratch import Scratch

__all__ = ["data_name", "having", "list_files", "open_samples", "sample_files"]


def data_name(source: object) -> str:
    """Return what messages call the data, at the start of a sentence."""
    if isinstance(source, str | os.PathLike):
        return str(Path(source))
    return UNNAMED_DATA


def open_samples(
    source: object, signature: Signature, data_options: DataOptions, most: int, disk: Scratch
) -> SampleSet:
    """Survey the user's data with the reader for its kind.

    Args:
        source: A file or a folder; an array, or a dict or tuple of arrays; or a list, an iterable or an
            indexed data set of batches, texts, images or paths.
        signature: The inputs to fill.
        data_options: How to read the data.
        most: The most samples to take from an iterable, which may be endless.
        disk: Receives a copy of an iterable's batches, since those can be read only once.

    Raises:
        InputError: If the data cannot be read, or does not fit the model.
    """
    if is_for_chats(signature):
        return samples_for_chat_model(data_name(source), source, signature, data_options)
    if isinstance(source, str | os.PathLike):
        return path_samples(Path(source), signature, data_options)
    return value_samples(source, signature, data_options, most, disk)

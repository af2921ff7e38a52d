"""What the reader of text needs from a voice's own library."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from bitwright.records import Tensors

Speak = Callable[[str, int], Tensors | None]
"""Turns a line into the model's inputs, if it has any phonemes. The number picks the speaker."""


class Phonemes(NamedTuple):
    library: str
    description: str
    """Of what each line gives, for the summary."""
    open: Callable[[], AbstractContextManager[Speak]]

"""The shapes that a user fixes a model's inputs to."""

import re

from bitwright.support.errors import InputError

_SHAPE = re.compile(r"(?:(?P<name>.+)=)?(?P<lengths>[1-9]\d{0,8}(?:[x,][1-9]\d{0,8})*)")


def parse_shape(text: str) -> tuple[str | None, tuple[int, ...]]:
    """Read `1x64` or `NAME=1x64`, as the input's name if there is one, and the lengths.

    Raises:
        InputError: If it is neither.
    """
    match = _SHAPE.fullmatch(text.strip())
    if match is None:
        raise InputError(f"The shape {text!r} cannot be read. Give lengths as 1x64, or as input_ids=1x64.")
    return match["name"], tuple(map(int, re.split("[x,]", match["lengths"])))

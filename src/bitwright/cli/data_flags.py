"""The options that say how to read the data, shared by every command that takes --data."""

import re
from typing import Annotated, Any

from typer import Option

from bitwright.cli.flags import option
from bitwright.support.errors import InputError

_SIZE, _COLOUR = (int, "224 or 48x320"), (float, "0.5 or 0.485,0.456,0.406")
_LISTS: dict[str, tuple[type, str]] = {"resize": _SIZE, "crop": _SIZE, "mean": _COLOUR, "std": _COLOUR}
Encoding = Annotated[str | None, option("Of text and tables, such as cp1251. Detected by default.", "CODEC")]


def _numbers(name: str, text: str) -> tuple[float, ...]:
    kind, example = _LISTS[name]
    try:
        return tuple(kind(part) for part in re.split(r"[x, ]+", text.strip().lower()))
    except ValueError:
        raise InputError(f"--{name} is {text!r}. Write it like {example}.") from None


def data_flags(
    tokenizer: Annotated[str | None, option("A tokenizer.json, or a folder or hub id.", "PATH")] = None,
    text_column: Annotated[list[str] | None, option("The column of text; twice for pairs.", "NAME")] = None,
    label_column: Annotated[str | None, option("The column of labels.", "NAME")] = None,
    encoding: Encoding = None,
    max_length: Annotated[int | None, option("Tokens in a text, or in a window of text.", "N")] = None,
    pooling: Annotated[
        str | None, option("Of token vectors: mean, cls, last, max or weighted.", "HOW")
    ] = None,
    prompt: Annotated[str | None, option("Put before each text; or a prompt's name.", "TEXT")] = None,
    resize: Annotated[str | None, option("The images' shorter side, or both sides.", "N|HxW")] = None,
    crop: Annotated[str | None, option("Keep this much of each image's centre.", "N|HxW")] = None,
    letterbox: Annotated[bool, Option("--letterbox", help="Fit each whole image, and pad it.")] = False,
    pixel_scale: Annotated[float | None, option("Multiplies 0..255; by default 1/255.", "X")] = None,
    mean: Annotated[str | None, option("Subtracted from the scaled pixels.", "X[,X,X]")] = None,
    std: Annotated[str | None, option("Divides the pixels after that.", "X[,X,X]")] = None,
    channel_order: Annotated[str | None, option("The order that the model takes.", "rgb|bgr")] = None,
    white_level: Annotated[float | None, option("White, in images of over 8 bits.", "X")] = None,
    sample_rate: Annotated[int | None, option("The rate that the model hears at.", "HZ")] = None,
    language: Annotated[str | None, option("What is spoken, or translated into, such as en.", "CODE")] = None,
    state: Annotated[list[str] | None, option("Feed an output to the next step.", "OUTPUT=INPUT")] = None,
    samples_per_run: Annotated[int | None, option("The most samples run at once.", "N")] = None,
    blank: Annotated[int | None, option("The blank class, for the ctc metric.", "N")] = None,
    box_format: Annotated[str | None, option("For the detection metric.", "xyxy|cxcywh")] = None,
) -> dict[str, Any]:
    """The keywords for `Reading` that the user set."""
    given = {name: x for name, x in locals().items() if x not in (None, []) and x is not False}
    return {name: _numbers(name, value) if name in _LISTS else value for name, value in given.items()}

"""The flags that say how to read the data, shared by every command that takes --data."""

import re
from collections.abc import Callable
from typing import Annotated

from bitwright.cli.flags import flag
from bitwright.cli.help_sections import Heading
from bitwright.support.errors import InputError

Encoding = Annotated[
    str | None, flag(Heading.TEXT, "CODEC", "Of text and tables, such as cp1251. Detected by default.")
]


def text_flags(
    tokenizer: Annotated[
        str | None, flag(Heading.TEXT, "PATH", "A tokenizer.json, or a folder or hub id.")
    ] = None,
    text_column: Annotated[
        list[str] | None, flag(Heading.TEXT, "NAME", "The column of text; twice for pairs.")
    ] = None,
    label_column: Annotated[str | None, flag(Heading.TEXT, "NAME", "The column of labels.")] = None,
    encoding: Encoding = None,
    max_length: Annotated[
        int | None, flag(Heading.TEXT, "N", "Tokens in a text, or in a window of text.")
    ] = None,
    pooling: Annotated[
        str | None, flag(Heading.TEXT, "HOW", "Of token vectors: mean, cls, last, max or weighted.")
    ] = None,
    prompt: Annotated[
        str | None, flag(Heading.TEXT, "TEXT", "Put before each text; or a prompt's name.")
    ] = None,
) -> dict[str, object]:
    """The flags for texts and tables."""
    return dict(locals())


def image_flags(
    resize: Annotated[
        str | None, flag(Heading.IMAGES, "N|HxW", "The images' shorter side, or both sides.")
    ] = None,
    crop: Annotated[
        str | None, flag(Heading.IMAGES, "N|HxW", "Keep this much of each image's centre.")
    ] = None,
    letterbox: Annotated[
        bool, flag(Heading.IMAGES, None, "Fit each whole image, and pad it.", "--letterbox")
    ] = False,
    pixel_scale: Annotated[
        float | None, flag(Heading.IMAGES, "X", "Multiplies 0..255; by default 1/255.")
    ] = None,
    mean: Annotated[str | None, flag(Heading.IMAGES, "X[,X,X]", "Subtracted from the scaled pixels.")] = None,
    std: Annotated[str | None, flag(Heading.IMAGES, "X[,X,X]", "Divides the pixels after that.")] = None,
    channel_order: Annotated[
        str | None, flag(Heading.IMAGES, "rgb|bgr", "The order that the model takes.")
    ] = None,
    white_level: Annotated[
        float | None, flag(Heading.IMAGES, "X", "White, in images of over 8 bits.")
    ] = None,
) -> dict[str, object]:
    """The flags for images."""
    return {
        "resize": _sides("--resize", resize),
        "crop": _sides("--crop", crop),
        "letterbox": letterbox or None,  # without the switch, the model's files decide
        "pixel_scale": pixel_scale,
        "mean": _channels("--mean", mean),
        "std": _channels("--std", std),
        "channel_order": channel_order,
        "white_level": white_level,
    }


def other_data_flags(
    sample_rate: Annotated[
        int | None, flag(Heading.OTHER_DATA, "HZ", "The rate that the model hears at.")
    ] = None,
    language: Annotated[
        str | None, flag(Heading.OTHER_DATA, "CODE", "What is spoken, or translated into, such as en.")
    ] = None,
    voices: Annotated[
        str | None, flag(Heading.OTHER_DATA, "PATH", "Kokoro's speakers: a .bin file or a folder.")
    ] = None,
    state: Annotated[
        list[str] | None, flag(Heading.OTHER_DATA, "OUTPUT=INPUT", "Feed an output to the next step.")
    ] = None,
    samples_per_run: Annotated[
        int | None, flag(Heading.OTHER_DATA, "N", "The most samples run at once.")
    ] = None,
    blank: Annotated[
        int | None, flag(Heading.OTHER_DATA, "N", "The blank class, for the ctc metric.")
    ] = None,
    box_format: Annotated[
        str | None, flag(Heading.OTHER_DATA, "xyxy|cxcywh", "How boxes are written, for detection.")
    ] = None,
) -> dict[str, object]:
    """The flags for sound, streams and the outputs of some tasks."""
    return dict(locals())


DATA_FLAGS = (text_flags, image_flags, other_data_flags)


def _sides(name: str, text: str | None) -> tuple[float, ...] | None:
    return _numbers(name, text, int, "224 or 48x320")


def _channels(name: str, text: str | None) -> tuple[float, ...] | None:
    return _numbers(name, text, float, "0.5 or 0.485,0.456,0.406")


def _numbers(
    name: str, text: str | None, parse: Callable[[str], float], example: str
) -> tuple[float, ...] | None:
    if text is None:
        return None
    parts = re.split(r"[x, ]+", text.strip().lower())
    try:
        return tuple(map(parse, parts))
    except ValueError:
        raise InputError(f"{name} is {text!r}. Write it like {example}.") from None

"""The options that say how to read the data, shared by every command that takes --data."""

import re
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from bitwright.errors import InputError


def _option(text: str, metavar: str) -> Any:
    return Option(help=text, metavar=metavar, show_default=False)


def _numbers(flag: str, text: str | None, kind: Callable[[str], float]) -> tuple[float, ...] | None:
    if text is None:
        return None
    try:
        return tuple(kind(part) for part in re.split(r"[x, ]+", text.strip().lower()))
    except ValueError:
        example = "224 or 48x320" if kind is int else "0.5 or 0.485,0.456,0.406"
        raise InputError(f"{flag} is {text!r}. Write it like {example}.") from None


def data_flags(
    tokenizer: Annotated[str | None, _option("A tokenizer.json, or a folder or hub id.", "PATH")] = None,
    text_column: Annotated[list[str] | None, _option("The column of text; twice for pairs.", "NAME")] = None,
    label_column: Annotated[str | None, _option("The column of labels.", "NAME")] = None,
    max_length: Annotated[int | None, _option("Tokens in a text, or in a window of text.", "N")] = None,
    pooling: Annotated[str | None, _option("How token vectors become one.", "mean|cls|last")] = None,
    resize: Annotated[str | None, _option("The images' shorter side, or both sides.", "N|HxW")] = None,
    crop: Annotated[str | None, _option("Keep this much of each image's centre.", "N|HxW")] = None,
    letterbox: Annotated[bool, Option("--letterbox", help="Fit each whole image, and pad it.")] = False,
    pixel_scale: Annotated[float | None, _option("Multiplies 0..255; by default 1/255.", "X")] = None,
    mean: Annotated[str | None, _option("Subtracted from the scaled pixels.", "X[,X,X]")] = None,
    std: Annotated[str | None, _option("Divides the pixels after that.", "X[,X,X]")] = None,
    channel_order: Annotated[str | None, _option("The order that the model takes.", "rgb|bgr")] = None,
    state: Annotated[list[str] | None, _option("Feed an output to the next step.", "OUTPUT=INPUT")] = None,
    samples_per_run: Annotated[int | None, _option("The most samples run at once.", "N")] = None,
    blank: Annotated[int | None, _option("The blank class, for the ctc metric.", "N")] = None,
    box_format: Annotated[str | None, _option("For the detection metric.", "xyxy|cxcywh")] = None,
) -> dict[str, Any]:
    """The keywords for `Reading` that the user set."""
    options = {
        "tokenizer": tokenizer,
        "text_column": text_column or None,
        "label_column": label_column,
        "max_length": max_length,
        "pooling": pooling,
        "resize": _numbers("--resize", resize, int),
        "crop": _numbers("--crop", crop, int),
        "letterbox": letterbox or None,
        "pixel_scale": pixel_scale,
        "mean": _numbers("--mean", mean, float),
        "std": _numbers("--std", std, float),
        "channel_order": channel_order,
        "state": state or None,
        "samples_per_run": samples_per_run,
        "blank": blank,
        "box_format": box_format,
    }
    return {name: value for name, value in options.items() if value is not None}

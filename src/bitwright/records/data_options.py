"""How a user's files become a model's inputs."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

from bitwright.support.errors import InputError

MAX_SIDE = 8192  # this and the ranges only catch slips, and were chosen by hand
_RANGES = {
    "max_length": (2, 1 << 17),
    "length_limit": (2, 1 << 31),
    "longest_side": (1, MAX_SIDE),
    "samples_per_run": (1, 4096),
    "sample_rate": (1000, 384_000),
    "blank": (-(1 << 31), 1 << 31),
}
_CHOICES = {
    "pooling": ("mean", "cls", "last", "max", "weighted"),
    "channel_order": ("rgb", "bgr"),
    "resample": ("nearest", "bilinear", "bicubic", "lanczos"),
    "box_format": ("xyxy", "cxcywh"),
}

StatePairs = tuple[tuple[str, str], ...]
"""(output, input): the output of one step is that input of the next."""


@dataclass(frozen=True)
class DataOptions:
    """Every option about the data. None means: take it from the model's files, or use the default."""

    tokenizer: Any = None  # a tokenizer.json, a folder or hub id that has one, or a loaded tokenizer
    text_column: str | Sequence[str] = ()
    label_column: str | None = None
    max_length: int | None = (
        None  # texts are cut to this many tokens; a language model reads windows of this length
    )
    length_limit: int | None = None  # the most tokens that the model takes
    pooling: str | None = None
    resize: int | tuple[int, int] | None = None  # the shorter side, or the height and width
    longest_side: int | None = None  # holds back a resize by the shorter side
    crop: int | tuple[int, int] | None = None
    letterbox: bool | None = None
    resample: str | None = None
    pixel_scale: float | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    channel_order: str | None = None
    class_names: Sequence[str] = ()
    state: Mapping[str, str] | Sequence[str] | StatePairs = ()
    samples_per_run: int | None = None
    blank: int | None = None
    box_format: str | None = None
    model_config: Mapping[str, Any] | None = None  # its config.json, as evidence of its task
    encoding: str | None = None  # of text files and tables
    prompt: str | None = None  # put before each text; or the name of one of the model's own prompts
    image_processor: Any = None  # the config of the model's own, or a loaded one from transformers
    audio_processor: Mapping[str, Any] | None = None  # the config of the model's own
    sample_rate: int | None = None
    generation_config: Mapping[str, Any] | None = None  # of an encoder-decoder model
    language: str | None = None  # that is spoken, or that is translated into
    white_level: float | None = None  # the value of white, in images of more than 8 bits

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            if (value := getattr(self, name)) is not None or check in (_names, _pairs):
                object.__setattr__(self, name, check(name, value))
        if isinstance(self.tokenizer, os.PathLike):
            object.__setattr__(self, "tokenizer", os.fspath(self.tokenizer))
        if not isinstance(self.prompt, str | None):
            raise InputError(f"prompt is {self.prompt!r}. Give a text, or the name of one of the model's.")
        if not isinstance(self.language, str | None):
            raise InputError(f"language is {self.language!r}. Give a code, such as 'en'.")
        if not (isinstance(self.image_processor, Mapping | None) or hasattr(self.image_processor, "to_dict")):
            raise InputError(f"image_processor is {self.image_processor!r}. Give one of transformers'.")
        by_hand = (self.resize, self.crop, self.letterbox, self.mean, self.std, self.pixel_scale)
        if hasattr(self.image_processor, "to_dict") and any(by_hand):
            raise InputError("image_processor does all the resizing and scaling. Leave out those options.")
        if len(self.text_column) > 2:
            raise InputError("Name one text column, or two for pairs.")
        if self.std is not None and min(_listed(self.std)) <= 0:
            raise InputError(f"std is {self.std}. It must be above zero.")
        for name in ("pixel_scale", "white_level"):
            number = getattr(self, name)
            if number is not None and not (isinstance(number, Real) and 0 < float(number) < math.inf):
                raise InputError(f"{name} is {number!r}. It must be a number above zero.")

    @classmethod
    def of(cls, **options: Any) -> "DataOptions":
        """Build from a caller's keywords, naming any that is unknown."""
        known = [field.name for field in fields(cls)]
        if unknown := sorted(set(options) - set(known)):
            raise InputError(f"There is no option {unknown[0]!r}. The data options are {', '.join(known)}.")
        return cls(**options)

    @property
    def state_pairs(self) -> StatePairs:
        return _pairs("state", self.state)

    def filled(self, **defaults: Any) -> "DataOptions":
        """A copy with these values wherever the user gave none."""
        unset = {k: v for k, v in defaults.items() if v is not None and getattr(self, k) in (None, ())}
        return replace(self, **unset)


def _choice(name: str, value: Any) -> str:
    if str(value).lower() not in _CHOICES[name]:
        raise InputError(f"{name} is {value!r}. Use one of {', '.join(_CHOICES[name])}.")
    return str(value).lower()


def _whole(name: str, value: Any) -> int:
    least, most = _RANGES.get(name, (1, MAX_SIDE))
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InputError(f"{name} is {value!r}. It must be a whole number from {least:,} to {most:,}.")
    return int(value)


def _listed(value: Any) -> list[Any]:
    return list(value) if hasattr(value, "__iter__") and not isinstance(value, str) else [value]


def _names(name: str, value: Any) -> tuple[str, ...]:
    names = [] if value is None else _listed(value)
    if not all(isinstance(item, str | int) for item in names):
        raise InputError(f"{name} is {value!r}. Give a name or a list of names.")
    return tuple(map(str, names))


def _pairs(option: str, value: Any) -> StatePairs:
    items = list(value.items()) if isinstance(value, Mapping) else _listed(value or ())
    pairs = [item.split("=") if isinstance(item, str) else _listed(item) for item in items]
    for item, pair in zip(items, pairs, strict=True):
        if len(pair) != 2 or not all(isinstance(name, str) and name for name in pair):
            raise InputError(f"The {option} {item!r} is not of the form OUTPUT=INPUT.")
    return tuple((pair[0], pair[1]) for pair in pairs)


def _size(name: str, value: Any) -> int | tuple[int, int]:
    sides = [_whole(name, side) for side in _listed(value)]
    if len(sides) not in (1, 2):
        raise InputError(f"{name} is {value!r}. Give one side, or the height and the width.")
    return sides[0] if len(sides) == 1 else (sides[0], sides[1])


def _channels(name: str, value: Any) -> tuple[float, ...]:
    numbers = _listed(value)
    if len(numbers) not in (1, 3) or not all(isinstance(x, Real) and math.isfinite(x) for x in numbers):
        raise InputError(f"{name} is {value!r}. Give one number, or one for each of the three channels.")
    return tuple(map(float, numbers))


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **{"text_column": _names, "class_names": _names, "state": _pairs},
    **{"resize": _size, "crop": _size, "mean": _channels, "std": _channels},
    **dict.fromkeys(_CHOICES, _choice),
    **dict.fromkeys(_RANGES, _whole),
}

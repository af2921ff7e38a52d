"""How a user's files become a model's inputs."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

from bitwright.errors import InputError

MAX_SIDE = 8192
MAX_TOKENS = 1 << 17
_CHOICES = {
    "pooling": ("mean", "cls", "last"),
    "channel_order": ("rgb", "bgr"),
    "resample": ("nearest", "bilinear", "bicubic", "lanczos"),
    "box_format": ("xyxy", "cxcywh"),
}

StatePairs = tuple[tuple[str, str], ...]
"""(output, input): the output of one step is that input of the next."""


@dataclass(frozen=True)
class Reading:
    """Every option about the data. None means: take it from the model's files, or use the default."""

    tokenizer: Any = None
    """A tokenizer.json, a folder or hub id that has one, or a loaded tokenizer."""
    text_column: str | Sequence[str] = ()
    label_column: str | None = None
    max_length: int | None = None
    """Texts are cut to this many tokens; a language model reads windows of this length."""
    length_limit: int | None = None
    """The most tokens that the model takes."""
    pooling: str | None = None
    resize: int | tuple[int, int] | None = None
    """The shorter side, or the height and width."""
    longest_side: int | None = None
    """Holds back a resize by the shorter side."""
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

    def __post_init__(self) -> None:
        clean: dict[str, Any] = {
            "text_column": _names("text_column", self.text_column),
            "class_names": _names("class_names", self.class_names),
            "state": _pairs(self.state),
            "resize": _size("resize", self.resize),
            "crop": _size("crop", self.crop),
            "mean": _channels("mean", self.mean),
            "std": _channels("std", self.std),
        }
        for name, allowed in _CHOICES.items():
            if (value := getattr(self, name)) is not None:
                clean[name] = str(value).lower()
                if clean[name] not in allowed:
                    raise InputError(f"{name} is {value!r}. Use one of {', '.join(allowed)}.")
        for name, least, most in (
            ("max_length", 2, MAX_TOKENS),
            ("length_limit", 2, 1 << 31),
            ("longest_side", 1, MAX_SIDE),
            ("samples_per_run", 1, 4096),
            ("blank", -(1 << 31), 1 << 31),
        ):
            if (value := getattr(self, name)) is not None:
                clean[name] = _whole(name, value, least, most)
        if isinstance(self.tokenizer, os.PathLike):
            clean["tokenizer"] = os.fspath(self.tokenizer)
        if len(clean["text_column"]) > 2:
            raise InputError("Name one text column, or two for pairs.")
        if clean["std"] is not None and min(clean["std"]) <= 0:
            raise InputError(f"std is {self.std}. It must be above zero.")
        scale = self.pixel_scale
        if scale is not None and not (isinstance(scale, Real) and 0 < scale < math.inf):
            raise InputError(f"pixel_scale is {scale!r}. It must be a number above zero.")
        for name, value in clean.items():
            object.__setattr__(self, name, value)

    @classmethod
    def of(cls, **options: Any) -> "Reading":
        """Build from a caller's keywords, naming any that is unknown."""
        known = [field.name for field in fields(cls)]
        if unknown := sorted(set(options) - set(known)):
            raise InputError(f"There is no option {unknown[0]!r}. The data options are {', '.join(known)}.")
        return cls(**options)

    @property
    def state_pairs(self) -> StatePairs:
        return _pairs(self.state)

    def filled(self, **defaults: Any) -> "Reading":
        """A copy with these values wherever the user gave none."""
        unset = {k: v for k, v in defaults.items() if v is not None and getattr(self, k) in (None, ())}
        return replace(self, **unset)


def _whole(name: str, value: Any, least: int, most: int) -> int:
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


def _pairs(value: Any) -> StatePairs:
    items = list(value.items()) if isinstance(value, Mapping) else _listed(value or ())
    pairs = [item.split("=") if isinstance(item, str) else _listed(item) for item in items]
    for item, pair in zip(items, pairs, strict=True):
        if len(pair) != 2 or not all(isinstance(name, str) and name for name in pair):
            raise InputError(f"The state {item!r} is not of the form OUTPUT=INPUT.")
    return tuple((pair[0], pair[1]) for pair in pairs)


def _size(name: str, value: Any) -> int | tuple[int, int] | None:
    if value is None:
        return None
    sides = [_whole(name, side, 1, MAX_SIDE) for side in _listed(value)]
    if len(sides) not in (1, 2):
        raise InputError(f"{name} is {value!r}. Give one side, or the height and the width.")
    return sides[0] if len(sides) == 1 else (sides[0], sides[1])


def _channels(name: str, value: Any) -> tuple[float, ...] | None:
    if value is None:
        return None
    numbers = _listed(value)
    if len(numbers) not in (1, 3) or not all(isinstance(x, Real) and math.isfinite(x) for x in numbers):
        raise InputError(f"{name} is {value!r}. Give one number, or one for each of the three channels.")
    return tuple(map(float, numbers))

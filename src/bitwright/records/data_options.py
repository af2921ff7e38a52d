"""The options that say how a user's files become a model's inputs."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Protocol

from numpy.typing import ArrayLike

from bitwright.support.errors import InputError

if TYPE_CHECKING:
    from PIL import Image

# These limits only catch slips, and were chosen by hand.
MAX_SIDE = 8192
LOWEST_SAMPLE_RATE = 1000
HIGHEST_SAMPLE_RATE = 384_000
_RANGES = {
    "max_length": (2, 1 << 17),
    "length_limit": (2, 1 << 31),
    "longest_side": (1, MAX_SIDE),
    "samples_per_run": (1, 4096),
    "sample_rate": (LOWEST_SAMPLE_RATE, HIGHEST_SAMPLE_RATE),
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

Config = Mapping[str, Any]
"""The content of one of a model's JSON files. Its values are whatever the file's author wrote."""


class LoadedTokenizer(Protocol):
    """A tokenizer object of `tokenizers` or of transformers."""

    def encode(self, text: str, /) -> object: ...

    def decode(self, ids: list[int], /) -> str: ...


class LoadedImageProcessor(Protocol):
    """An image processor object of transformers."""

    def __call__(self, image: "Image.Image", /) -> Mapping[str, Sequence[ArrayLike]]: ...

    def to_dict(self) -> Config: ...


@dataclass(frozen=True)
class DataOptions:
    """Every option about the data. One that is left unset comes from the model's files, or has a default.

    `jobs.keywords.DataKeywords` says what each one means.

    Raises:
        InputError: If an option has the wrong type, is out of its range or contradicts another.
    """

    tokenizer: str | os.PathLike[str] | LoadedTokenizer | None = None
    text_column: str | Sequence[str] = ()
    label_column: str | None = None
    max_length: int | None = None
    length_limit: int | None = None
    pooling: str | None = None
    resize: int | tuple[int, int] | None = None
    longest_side: int | None = None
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
    model_config: Config | None = None
    encoding: str | None = None
    prompt: str | None = None
    image_processor: Config | LoadedImageProcessor | None = None
    audio_processor: Config | None = None
    sample_rate: int | None = None
    generation_config: Config | None = None
    language: str | None = None
    white_level: float | None = None
    voice_config: Config | None = None
    voices: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        self._normalize()
        self._check_texts()
        self._check_images()

    def _normalize(self) -> None:
        """Check each option that has several spellings, and store it in one form."""
        for name, parse in _PARSERS.items():
            value = getattr(self, name)
            if value is not None or name in _EMPTY_WHEN_UNSET:
                object.__setattr__(self, name, parse(name, value))
        if isinstance(self.tokenizer, os.PathLike):
            object.__setattr__(self, "tokenizer", os.fspath(self.tokenizer))

    def _check_texts(self) -> None:
        if not isinstance(self.prompt, str | None):
            raise InputError(f"prompt is {self.prompt!r}. Give a text, or the name of one of the model's.")
        if not isinstance(self.language, str | None):
            raise InputError(f"language is {self.language!r}. Give a code, such as 'en'.")
        if not isinstance(self.voices, str | os.PathLike | None):
            raise InputError(f"voices is {self.voices!r}. Give the path of a file or a folder.")
        if len(self.text_column) > 2:
            raise InputError("Name one text column, or two for pairs.")

    def _check_images(self) -> None:
        is_loaded = hasattr(self.image_processor, "to_dict")
        if not is_loaded and not isinstance(self.image_processor, Mapping | None):
            raise InputError(f"image_processor is {self.image_processor!r}. Give one of transformers'.")
        by_hand = (self.resize, self.crop, self.letterbox, self.mean, self.std, self.pixel_scale)
        if is_loaded and any(by_hand):
            raise InputError("image_processor does all the resizing and scaling. Leave out those options.")
        if self.std is not None and min(_parse_channels("std", self.std)) <= 0:
            raise InputError(f"std is {self.std}. It must be above zero.")
        for name in ("pixel_scale", "white_level"):
            number = getattr(self, name)
            is_positive = isinstance(number, Real) and 0 < float(number) < math.inf
            if number is not None and not is_positive:
                raise InputError(f"{name} is {number!r}. It must be a number above zero.")

    @classmethod
    def of(cls, **options: Any) -> "DataOptions":
        """Build from a caller's keywords, which nothing has checked yet.

        Raises:
            InputError: If a keyword is no option, or its value is not valid.
        """
        known = [field.name for field in fields(cls)]
        unknown = sorted(set(options) - set(known))
        if unknown:
            raise InputError(f"There is no option {unknown[0]!r}. The data options are {', '.join(known)}.")
        return cls(**options)

    @property
    def state_pairs(self) -> StatePairs:
        """`state` as (output, input) pairs."""
        return _parse_pairs("state", self.state)

    def filled(self, **defaults: Any) -> "DataOptions":
        """Return a copy in which each option that is still unset takes its value from `defaults`.

        Raises:
            InputError: If a default that is used is not valid.
        """
        changes = {}
        for name, value in defaults.items():
            if value is not None and getattr(self, name) in (None, ()):
                changes[name] = value
        return replace(self, **changes)


def _as_list(value: object) -> list[object]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [value]


def _parse_choice(name: str, value: object) -> str:
    choice = str(value).lower()
    if choice not in _CHOICES[name]:
        raise InputError(f"{name} is {value!r}. Use one of {', '.join(_CHOICES[name])}.")
    return choice


def _parse_integer(name: str, value: object) -> int:
    least, most = _RANGES.get(name, (1, MAX_SIDE))
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InputError(f"{name} is {value!r}. It must be a whole number from {least:,} to {most:,}.")
    return int(value)


def _parse_names(name: str, value: object) -> tuple[str, ...]:
    if value is None:
        return ()
    names = _as_list(value)
    if not all(isinstance(item, str | int) for item in names):
        raise InputError(f"{name} is {value!r}. Give a name or a list of names.")
    return tuple(map(str, names))


def _parse_pairs(name: str, value: object) -> StatePairs:
    if isinstance(value, Mapping):
        value = value.items()
    pairs = []
    for item in _as_list(value or ()):
        sides = _as_list(item.split("=") if isinstance(item, str) else item)
        match sides:
            case [str(output), str(next_input)] if output and next_input:
                pairs.append((output, next_input))
            case _:
                raise InputError(f"The {name} {item!r} is not of the form OUTPUT=INPUT.")
    return tuple(pairs)


def _parse_size(name: str, value: object) -> int | tuple[int, int]:
    sides = [_parse_integer(name, side) for side in _as_list(value)]
    if len(sides) == 1:
        return sides[0]
    if len(sides) == 2:
        return sides[0], sides[1]
    raise InputError(f"{name} is {value!r}. Give one side, or the height and the width.")


def _parse_channels(name: str, value: object) -> tuple[float, ...]:
    given = _as_list(value)
    numbers = [float(item) for item in given if isinstance(item, Real) and math.isfinite(item)]
    if len(given) not in (1, 3) or len(numbers) < len(given):
        raise InputError(f"{name} is {value!r}. Give one number, or one for each of the three channels.")
    return tuple(numbers)


_PARSERS: dict[str, Callable[[str, object], object]] = {
    "text_column": _parse_names,
    "class_names": _parse_names,
    "state": _parse_pairs,
    "resize": _parse_size,
    "crop": _parse_size,
    "mean": _parse_channels,
    "std": _parse_channels,
    **dict.fromkeys(_CHOICES, _parse_choice),
    **dict.fromkeys(_RANGES, _parse_integer),
}
_EMPTY_WHEN_UNSET = ("text_column", "class_names", "state")

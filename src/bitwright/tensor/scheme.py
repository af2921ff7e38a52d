"""How a tensor is quantized."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from enum import Enum
from typing import Self

import numpy as np

from bitwright.support.errors import InputError
from bitwright.tensor.arrays import Shape, ceil_div
from bitwright.tensor.checks import member
from bitwright.tensor.formats import AccPrecision, Propagation, QuantMode, QuantStore, QuantValue, ScaleType

WHOLE_AXIS = -1
_PRESETS = {
    "mxfp4": "e2m1,scale=ue8m0,block=32,store=u32",
    "mxfp8": "e4m3,scale=ue8m0,block=32",
}


@dataclass(frozen=True, init=False, repr=False)
class QuantScheme:
    """The formats of a tensor's codes and scales, and which values share a scale.

    Each option is an enum member, or its name in any letter case. `str` writes a scheme as text such as
    `q4f,block=1x32,scale=f16`, and `parse` reads that.

    Args:
        value: The format of the codes.
        scale: The type that scales are stored in.
        store: Whether the codes are packed.
        block: None for one scale in all, or a shape that lines up with the tensor's last axes, as in
            broadcasting. -1 spans an axis: `(1, -1)` is a scale a row, and `32` one for each 32 values of
            a row.
        mode: Whether each block has a zero point.
        acc_precision: The type that products and sums keep their running total in.
        propagation: Whether the results of arithmetic are quantized again.

    Raises:
        InputError: An option is unknown, a block size is neither positive nor -1, or the mode is affine and
            the codes are not integers.
    """

    __module__ = "bitwright"
    value: QuantValue
    scale: ScaleType
    store: QuantStore
    block: Shape | None
    mode: QuantMode
    acc_precision: AccPrecision
    propagation: Propagation

    def __init__(
        self,
        value: QuantValue | str = QuantValue.Q8F,
        scale: ScaleType | str = ScaleType.F32,
        store: QuantStore | str = QuantStore.NATIVE,
        block: Sequence[int] | int | None = None,
        mode: QuantMode | str = QuantMode.SYMMETRIC,
        acc_precision: AccPrecision | str = AccPrecision.F32,
        propagation: Propagation | str = Propagation.INHIBIT,
    ) -> None:
        vars(self).update(
            value=member(QuantValue, value, "value type"),
            scale=member(ScaleType, scale, "scale type"),
            store=member(QuantStore, store, "store"),
            block=_checked_block(block),
            mode=member(QuantMode, mode, "mode"),
            acc_precision=member(AccPrecision, acc_precision, "precision for sums"),
            propagation=member(Propagation, propagation, "propagation"),
        )
        if self.mode is QuantMode.AFFINE and not self.value.is_integer:
            raise InputError(
                f"{self.value.name} has no zero point, so it cannot be affine. "
                "Use the symmetric mode, or an integer value type."
            )

    @classmethod
    def parse(
        cls,
        text: str,
        *,
        scale: ScaleType | str = ScaleType.F32,
        store: QuantStore | str = QuantStore.NATIVE,
        block: Sequence[int] | int | None = None,
        mode: QuantMode | str = QuantMode.SYMMETRIC,
        acc_precision: AccPrecision | str = AccPrecision.F32,
        propagation: Propagation | str = Propagation.INHIBIT,
    ) -> Self:
        """Read a scheme from text, such as `q4f,block=1x32,scale=f16`.

        Args:
            text: A value type, or one of the short forms `mxfp4` and `mxfp8`, and then any options as
                NAME=VALUE, all joined by commas. A block is `tensor`, `row`, or sizes as in `128x128`.
            scale: The scale type, unless the text gives one.
            store: The store, unless the text gives one.
            block: The block, unless the text gives one.
            mode: The mode, unless the text gives one.
            acc_precision: The precision of sums, unless the text gives one.
            propagation: The propagation, unless the text gives one.

        Raises:
            InputError: The text cannot be read, or is no valid scheme.
        """
        head, *given_options = (part.strip().lower() for part in text.split(","))
        value, *preset_options = _PRESETS.get(head, head).split(",")
        names = [field.name for field in fields(cls) if field.name != "value"]
        choices = {}
        for option in preset_options + given_options:
            if not option:
                continue
            name, equals, choice = (word.strip() for word in option.partition("="))
            if not equals or name not in names:
                raise InputError(
                    f"Cannot read {option!r} in the scheme {text!r}. Write NAME=VALUE with a name from "
                    f"{', '.join(names)}, as in q4f,block=1x32,scale=f16."
                )
            if name == "block":
                block = _parse_block(choice)
            else:
                choices[name] = choice
        return cls(
            value,
            scale=choices.get("scale", scale),
            store=choices.get("store", store),
            block=block,
            mode=choices.get("mode", mode),
            acc_precision=choices.get("acc_precision", acc_precision),
            propagation=choices.get("propagation", propagation),
        )

    @property
    def level(self) -> str:
        """What shares a scale: "tensor" or "block"."""
        return "tensor" if self.block is None else "block"

    @property
    def stored_bits(self) -> int:
        """The bits that one code takes in the store."""
        return self.value.bits if self.store is QuantStore.U32 else 8

    def check_rank(self, shape: Shape) -> None:
        """Check that the block lines up with a tensor of this shape.

        Raises:
            InputError: The block has a size above 1 on an axis that the tensor lacks.
        """
        if self.block is None:
            return
        extra_sizes = self.block[: -max(len(shape), 1)]
        if any(size > 1 for size in extra_sizes):
            raise InputError(
                f"The block {self.block} has more axes than the tensor's shape {shape}. Use a shorter block."
            )

    def block_shape(self, shape: Shape) -> Shape:
        """Return the block for a tensor of this shape: one size an axis, and none longer than its axis."""
        rank = len(shape)
        if self.block is None:
            aligned = (WHOLE_AXIS,) * rank
        else:
            padded = (1,) * rank + self.block
            aligned = padded[len(self.block) :]
        sizes = []
        for size, length in zip(aligned, shape, strict=True):
            fitted = length if size == WHOLE_AXIS else min(size, length)
            sizes.append(max(fitted, 1))
        return tuple(sizes)

    def grid_shape(self, shape: Shape) -> Shape:
        """Return how many blocks lie along each axis of a tensor of this shape.

        A scheme without blocks has its one scale even when the tensor is empty.
        """
        if self.block is None:
            return (1,) * len(shape)
        return tuple(map(ceil_div, shape, self.block_shape(shape)))

    def with_block(self, block: Shape | None) -> Self:
        """Return the same scheme with another block."""
        return replace(self, block=block)

    def _shown_options(self) -> dict[str, object]:
        """Return the value type, and the options that differ from their defaults, as plain values."""
        options = {}
        for name, choice in vars(self).items():
            if name == "value" or choice != getattr(_DEFAULT, name):
                options[name] = choice.value if isinstance(choice, Enum) else choice
        return options

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={choice!r}" for name, choice in self._shown_options().items())
        return f"QuantScheme({arguments})"

    def __str__(self) -> str:
        options = self._shown_options()
        del options["value"]
        if self.block is not None:
            options["block"] = "x".join(map(str, self.block))
        assignments = [f"{name}={choice}" for name, choice in options.items()]
        return ",".join([self.value.value, *assignments])


def _parse_block(text: str) -> Shape | None:
    if text == "tensor":
        return None
    if text == "row":
        return (WHOLE_AXIS,)
    try:
        return tuple(map(int, text.split("x")))
    except ValueError:
        raise InputError(
            f"Cannot read the block {text!r}. Write tensor, row, or sizes as in 128x128."
        ) from None


def _is_block_size(size: object) -> bool:
    if isinstance(size, bool) or not isinstance(size, int | np.integer):
        return False
    return int(size) > 0 or int(size) == WHOLE_AXIS


def _checked_block(block: object) -> Shape | None:
    if block is None:
        return None
    sizes = tuple(block) if isinstance(block, tuple | list) else (block,)
    if not all(map(_is_block_size, sizes)):
        raise InputError(f"block is {block!r}. Pass sizes above 0, or -1 for a whole axis, as in (1, 32).")
    if not sizes:
        return None
    return tuple(map(int, sizes))


_DEFAULT = QuantScheme()
GGUF_BLOCK = 32
GGUF_SCHEMES = {
    "q8_0": QuantScheme("q8f", "f16", block=GGUF_BLOCK),
    "q4_0": QuantScheme("q4f", "f16", "u32", GGUF_BLOCK),
    "mxfp4": QuantScheme.parse("mxfp4"),
}


def fits_gguf(shape: Shape) -> bool:
    """Say whether a tensor's rows are whole GGUF blocks."""
    return len(shape) > 0 and shape[-1] % GGUF_BLOCK == 0


def as_scheme(scheme: QuantScheme | str | None) -> QuantScheme:
    """Turn a user's argument into a scheme. None means the default one."""
    if scheme is None:
        return _DEFAULT
    if isinstance(scheme, str):
        return QuantScheme.parse(scheme)
    if not isinstance(scheme, QuantScheme):
        raise InputError(f"scheme is {scheme!r}. Pass a QuantScheme, or text such as 'q4f,block=32'.")
    return scheme

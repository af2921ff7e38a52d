"""How a tensor is quantized."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from bitwright.support.errors import InputError
from bitwright.tensor.checks import member
from bitwright.tensor.formats import AccPrecision, Propagation, QuantMode, QuantStore, QuantValue, ScaleType

Shape = tuple[int, ...]
WHOLE = -1
_PRESETS = {
    "mxfp4": "e2m1,scale=ue8m0,block=32,store=u32",
    "mxfp8": "e4m3,scale=ue8m0,block=32",
}


@dataclass(frozen=True, init=False, repr=False)
class QuantScheme:
    """The formats of codes and scales, and which values share a scale. Takes enums or their names.

    `block` is None for one scale in all, or a shape that lines up with the tensor's last axes, as in
    broadcasting. -1 spans an axis: `(1, -1)` is a scale a row, and `32` one for each 32 values of a row.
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
            block=_block(block),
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
    def parse(cls, text: str, **defaults: Any) -> Self:
        """Read what `str` writes, such as `q4f,block=1x32,scale=f16`. `mxfp4` and `mxfp8` are short forms."""
        head, *rest = (part.strip().lower() for part in text.split(","))
        value, *preset = _PRESETS.get(head, head).split(",")
        names = [field.name for field in fields(cls)][1:]
        options = dict(defaults)
        for part in filter(None, preset + rest):
            name, equals, choice = (word.strip() for word in part.partition("="))
            if not equals or name not in names:
                raise InputError(
                    f"Cannot read {part!r} in the scheme {text!r}. Write NAME=VALUE with a name from "
                    f"{', '.join(names)}, as in q4f,block=1x32,scale=f16."
                )
            options[name] = _parse_block(choice) if name == "block" else choice
        return cls(value, **options)

    @property
    def level(self) -> str:
        return "tensor" if self.block is None else "block"

    @property
    def stored_bits(self) -> int:
        """What one code takes in the store."""
        return self.value.bits if self.store is QuantStore.U32 else 8

    def check_rank(self, shape: Shape) -> None:
        if any(size > 1 for size in (self.block or ())[: -max(len(shape), 1)]):
            raise InputError(
                f"The block {self.block} has more axes than the tensor's shape {shape}. Use a shorter block."
            )

    def block_shape(self, shape: Shape) -> Shape:
        """The block for a tensor of this shape: one size an axis, and none longer than its axis."""
        block = (WHOLE,) * len(shape) if self.block is None else (1,) * len(shape) + self.block
        sizes = zip(block[len(block) - len(shape) :], shape, strict=True)
        return tuple(max(length if size == WHOLE else min(size, length), 1) for size, length in sizes)

    def grid_shape(self, shape: Shape) -> Shape:
        """How many blocks lie along each axis. A tensor-level scheme has its one scale even when empty."""
        if self.block is None:
            return (1,) * len(shape)
        return tuple(-(-length // size) for length, size in zip(shape, self.block_shape(shape), strict=True))

    def with_block(self, block: Shape | None) -> Self:
        return replace(self, block=block)

    def _changes(self) -> dict[str, Any]:
        default = vars(_DEFAULT)
        chosen = {name: x for name, x in vars(self).items() if name == "value" or x != default[name]}
        return {name: getattr(choice, "value", choice) for name, choice in chosen.items()}

    def __repr__(self) -> str:
        return f"QuantScheme({', '.join(f'{name}={choice!r}' for name, choice in self._changes().items())})"

    def __str__(self) -> str:
        options = self._changes()
        if self.block is not None:
            options["block"] = "x".join(map(str, self.block))
        return ",".join([options.pop("value"), *(f"{name}={choice}" for name, choice in options.items())])


def _parse_block(text: str) -> Shape | None:
    named = {"tensor": None, "row": (WHOLE,)}
    try:
        return named[text] if text in named else tuple(map(int, text.split("x")))
    except ValueError:
        raise InputError(
            f"Cannot read the block {text!r}. Write tensor, row, or sizes as in 128x128."
        ) from None


def _block(block: Any) -> Shape | None:
    if block is None:
        return None
    sizes = tuple(block) if isinstance(block, tuple | list) else (block,)
    whole_numbers = all(isinstance(size, int | np.integer) and not isinstance(size, bool) for size in sizes)
    if not whole_numbers or not all(size > 0 or size == WHOLE for size in sizes):
        raise InputError(f"block is {block!r}. Pass sizes above 0, or -1 for a whole axis, as in (1, 32).")
    return tuple(map(int, sizes)) or None


_DEFAULT = QuantScheme()
GGUF_BLOCK = 32
GGUF_SCHEMES = {
    "q8_0": QuantScheme("q8f", "f16", block=GGUF_BLOCK),
    "q4_0": QuantScheme("q4f", "f16", "u32", GGUF_BLOCK),
    "mxfp4": QuantScheme.parse("mxfp4"),
}


def fits_gguf(shape: Shape) -> bool:
    return bool(shape) and shape[-1] % GGUF_BLOCK == 0


def as_scheme(scheme: QuantScheme | str | None) -> QuantScheme:
    if isinstance(scheme, str):
        return QuantScheme.parse(scheme)
    if scheme is not None and not isinstance(scheme, QuantScheme):
        raise InputError(f"scheme is {scheme!r}. Pass a QuantScheme, or text such as 'q4f,block=32'.")
    return scheme or _DEFAULT

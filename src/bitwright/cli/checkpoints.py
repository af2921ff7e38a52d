"""The commands `pack` and `unpack`."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bitwright.cli.terminal import console
from bitwright.report.escape import printable

if TYPE_CHECKING:
    from bitwright.tensor.checkpoints import CheckpointReport, TensorReport

_SCHEME_HELP = (
    "A value type (q8f, q8s, q4f, q4s, q2f, q2s, e4m3, e5m2, e2m1, nf4), then any options, as in "
    "q4f,block=64,scale=f16,mode=affine. Blocks are of 32 by default. "
    "Also mxfp4, mxfp8, and GGUF's q8_0 and q4_0."
)


def _size(count: int) -> str:
    for unit, factor in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return f"{count} B"


def _printer(with_snr: bool) -> Callable[["TensorReport"], None]:
    """Prints each tensor as it is done, under a heading that waits for the first."""
    screen, started = console(), False

    def line(before: str, after: str, snr: str, shape: str, name: str) -> None:
        screen.print(f"{before:>9} {after:>9}{f' {snr:>8}' if with_snr else ''}  {shape:<16} {name}")

    def show(tensor: "TensorReport") -> None:
        nonlocal started
        if not started:
            line("before", "after", "SNR", "shape", "tensor")
            started = True
        snr = (
            "kept"
            if tensor.snr_db is None
            else "exact"
            if math.isinf(tensor.snr_db)
            else f"{tensor.snr_db:.1f} dB"
        )
        shape = "x".join(map(str, tensor.shape)) or "scalar"
        line(_size(tensor.bytes_before), _size(tensor.bytes_after), snr, shape, printable(tensor.name))

    return show


def _wrote(output: Path, report: "CheckpointReport") -> str:
    return f"Wrote {printable(str(output))}: {_size(report.bytes_before)} to {_size(report.bytes_after)}"


def pack(
    weights: Annotated[
        Path, typer.Argument(metavar="WEIGHTS", help="A .safetensors, .npz or .gguf checkpoint.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .safetensors or .gguf file to write.")],
    scheme: Annotated[str, typer.Option(help=_SCHEME_HELP)] = "q8f",
    keep: Annotated[
        list[str] | None,
        typer.Option(help="Leave tensors with such names alone, as in '*.embed*'. Repeatable."),
    ] = None,
) -> None:
    """Shrink a checkpoint's weights, and show what each tensor lost."""
    from bitwright.tensor import checkpoints

    report = checkpoints.pack(weights, output, scheme, keep=keep or (), on_tensor=_printer(with_snr=True))
    screen = console()
    screen.print(f"{_wrote(output, report)}, {report.bytes_before / report.bytes_after:.2f} times smaller.")
    snr, name = min((tensor.snr_db, tensor.name) for tensor in report.tensors if tensor.snr_db is not None)
    if math.isfinite(snr):
        screen.print(f"The lowest signal-to-noise ratio is {snr:.1f} dB, in {printable(name)}.")


def unpack(
    packed: Annotated[
        Path, typer.Argument(metavar="PACKED", help="A file from `bitwright pack`, or a GGUF file.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The .safetensors, .npz or .gguf file to write.")
    ],
    dtype: Annotated[
        str | None, typer.Option(help="float32, float16 or bfloat16. By default, what each tensor was.")
    ] = None,
) -> None:
    """Restore a packed checkpoint to floats."""
    from bitwright.tensor import checkpoints

    report = checkpoints.unpack(packed, output, dtype, on_tensor=_printer(with_snr=False))
    console().print(f"{_wrote(output, report)}.")


def register(app: typer.Typer) -> None:
    """Add this module's commands."""
    app.command()(pack)
    app.command()(unpack)

"""The commands `pack` and `unpack`."""

import math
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


def _format_size(byte_count: int) -> str:
    for unit, factor in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if byte_count >= factor:
            return f"{byte_count / factor:.1f} {unit}"
    return f"{byte_count} B"


def _format_snr(snr_db: float | None) -> str:
    if snr_db is None:
        return "kept"
    if math.isinf(snr_db):
        return "exact"
    return f"{snr_db:.1f} dB"


class _TensorTable:
    """Prints a row for each tensor as it is done, under a heading that waits for the first."""

    def __init__(self, with_snr: bool) -> None:
        self._screen = console()
        self._with_snr = with_snr
        self._has_heading = False

    def add(self, tensor: "TensorReport") -> None:
        if not self._has_heading:
            self._print_row("before", "after", "SNR", "shape", "tensor")
            self._has_heading = True
        before = _format_size(tensor.bytes_before)
        after = _format_size(tensor.bytes_after)
        shape = "x".join(map(str, tensor.shape)) if tensor.shape else "scalar"
        self._print_row(before, after, _format_snr(tensor.snr_db), shape, printable(tensor.name))

    def _print_row(self, before: str, after: str, snr: str, shape: str, name: str) -> None:
        figures = f"{before:>9} {after:>9}"
        if self._with_snr:
            figures += f" {snr:>8}"
        self._screen.print(f"{figures}  {shape:<16} {name}")


def _summary(output: Path, report: "CheckpointReport") -> str:
    before = _format_size(report.bytes_before)
    after = _format_size(report.bytes_after)
    return f"Wrote {printable(str(output))}: {before} to {after}"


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

    table = _TensorTable(with_snr=True)
    report = checkpoints.pack(weights, output, scheme, keep=keep or (), on_tensor=table.add)
    screen = console()
    shrinkage = report.bytes_before / report.bytes_after
    screen.print(f"{_summary(output, report)}, {shrinkage:.2f} times smaller.")
    ratios = [(tensor.snr_db, tensor.name) for tensor in report.tensors if tensor.snr_db is not None]
    lowest_snr, name = min(ratios)
    if math.isfinite(lowest_snr):
        screen.print(f"The lowest signal-to-noise ratio is {lowest_snr:.1f} dB, in {printable(name)}.")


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

    table = _TensorTable(with_snr=False)
    report = checkpoints.unpack(packed, output, dtype, on_tensor=table.add)
    console().print(f"{_summary(output, report)}.")


def register(app: typer.Typer) -> None:
    """Add this module's commands."""
    app.command()(pack)
    app.command()(unpack)

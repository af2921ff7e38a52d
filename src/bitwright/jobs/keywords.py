"""The keywords that the jobs take, each with its type and its meaning.

A job declares `**options: Unpack[...]`, which type checkers and editors read as separate keywords. The
decorator `with_keywords` makes them so at run time too: for `inspect.signature`, for `help`, and for typos.
"""

import difflib
import functools
import inspect
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, ParamSpec, Protocol, TypedDict, TypeVar, get_args

import onnx

from bitwright.records import StatePairs
from bitwright.records.data_options import Config, LoadedImageProcessor, LoadedTokenizer
from bitwright.support.errors import InputError
from bitwright.support.files import PathLike

P = ParamSpec("P")
R = TypeVar("R")

_DOCSTRING_WIDTH = 106  # a line of source, less a docstring's own indent


class TorchModule(Protocol):
    """A `torch.nn.Module`. torch is optional, so its own class cannot be named here."""

    def modules(self) -> Iterable[object]: ...


ModelLike = PathLike | onnx.ModelProto | TorchModule
"""An ONNX file or a ModelProto, a model folder, a hub id or a torch module."""


class TextKeywords(TypedDict, total=False):
    """How texts and tables are read."""

    tokenizer: Annotated[
        PathLike | LoadedTokenizer | None,
        "A `tokenizer.json`, a folder or hub id that has one, or a loaded tokenizer.",
    ]
    text_column: Annotated[
        str | int | Sequence[str | int] | None,
        "The name or position of a table's column of text, or two of them for pairs of texts.",
    ]
    label_column: Annotated[str | None, "The name of a table's column of labels, or of transcripts."]
    class_names: Annotated[
        Sequence[str] | None,
        "The name of each class, in the order of the model's outputs. Labels may then be these names.",
    ]
    encoding: Annotated[
        str | None,
        "The encoding of text files and tables, as one of Python's codecs. It is detected if unset.",
    ]
    max_length: Annotated[
        int | None, "Texts are cut to this many tokens. A language model reads windows of this length."
    ]
    length_limit: Annotated[int | None, "The most tokens that the model takes."]
    pooling: Annotated[
        str | None, "How token vectors become one vector: `mean`, `cls`, `last`, `max` or `weighted`."
    ]
    prompt: Annotated[
        str | None, "A text to put before each text, or the name of one of the model's own prompts."
    ]


class ImageKeywords(TypedDict, total=False):
    """How images are read."""

    resize: Annotated[
        int | Sequence[int] | None,
        "The length in pixels that an image's shorter side is scaled to, or its (height, width).",
    ]
    longest_side: Annotated[
        int | None, "The most pixels that the longer side may reach when `resize` sets the shorter one."
    ]
    crop: Annotated[
        int | Sequence[int] | None,
        "The side, or the (height, width), of the centre that is kept of each image after resizing.",
    ]
    letterbox: Annotated[
        bool | None,
        "Whether to fit each whole image into `resize`, or the model's size, and pad it with grey.",
    ]
    resample: Annotated[
        str | None, "The filter for resizing: `nearest`, `bilinear` (the default), `bicubic` or `lanczos`."
    ]
    pixel_scale: Annotated[
        float | None, "Multiplies pixel values, which run from 0 to 255. The default is 1/255."
    ]
    mean: Annotated[
        float | Sequence[float] | None,
        "Subtracted from the scaled pixels: one number, or one for each of three channels.",
    ]
    std: Annotated[
        float | Sequence[float] | None,
        "Divides the pixels after `mean` is subtracted: one number, or one for each of three channels.",
    ]
    channel_order: Annotated[
        str | None, "The order of colours that the model takes: `rgb` (the default) or `bgr`."
    ]
    white_level: Annotated[
        float | None, "The value of white in images of more than 8 bits, such as 4095 for 12 bits."
    ]
    image_processor: Annotated[
        Config | LoadedImageProcessor | None,
        "The config of the model's image processor, or a loaded processor of transformers.",
    ]


class DataKeywords(TextKeywords, ImageKeywords, total=False):
    """How the data is read. Whatever is left unset comes from the model's files, or has a default."""

    sample_rate: Annotated[int | None, "The rate in Hz that the model hears at, where no config states it."]
    audio_processor: Annotated[Config | None, "The config of the model's feature extractor for sound."]
    language: Annotated[
        str | None,
        "The code of the language that is spoken or is translated into, or `auto` to leave it to the model.",
    ]
    generation_config: Annotated[
        Config | None, "The content of an encoder-decoder model's `generation_config.json`."
    ]
    voice_config: Annotated[Config | None, "The content of a Piper voice's `.onnx.json`."]
    voices: Annotated[
        PathLike | None, "Kokoro's speakers: one's `.bin` file, a folder of them, or an archive of several."
    ]
    model_config: Annotated[
        Config | None, "The content of the model's `config.json`, which is evidence of its task."
    ]
    state: Annotated[
        Mapping[str, str] | Sequence[str] | StatePairs | None,
        "The outputs that feed a streaming model's next step: `{output: input}`, or `['OUTPUT=INPUT']`.",
    ]
    samples_per_run: Annotated[
        int | None, "The most samples in a batch. The default is 8, or fewer for large samples."
    ]
    blank: Annotated[int | None, "The number of the blank class, for the `ctc` metric."]
    box_format: Annotated[
        str | None,
        "How a detector writes its boxes: `xyxy` for corners, or `cxcywh` for the centre and the size.",
    ]


class MeasuringKeywords(TypedDict, total=False):
    """How a model is scored and timed."""

    max_error: Annotated[
        float | None,
        "The budget, in percent, for the outputs that the task's metric does not read. The default is 5.",
    ]
    strict: Annotated[
        bool | None, "Whether the drop's upper bound must keep the budget too. The default is False."
    ]
    effort: Annotated[
        Literal["quick", "normal", "thorough"] | None,
        "How many samples each stage takes, and how many plans are tried. The default is `normal`. "
        "`thorough` also fits each layer to the errors of those before it.",
    ]
    seed: Annotated[int | None, "Decides the split of the data, and every sampling. The default is 0."]
    batch_size: Annotated[int | None, "The batch size to be fast at, and to time. The default is 1."]
    threads: Annotated[int | None, "The threads to be fast on, and to time on. The default is 1."]
    cache: Annotated[
        PathLike | None, "A folder that keeps costly results for the next run. `compare` has none to keep."
    ]


class SearchKeywords(TypedDict, total=False):
    """What the result should be like, and where it must run."""

    prefer: Annotated[
        Literal["balanced", "size", "speed"] | None, "What to spend the budget on. The default is `balanced`."
    ]
    max_size: Annotated[
        int | str | None,
        "Asks for the most accurate model under this size, in bytes or as `25MB`. "
        "A budget then applies only if you give one.",
    ]
    max_memory: Annotated[
        int | str | None, "The most that loading the result and one run may take, in bytes or as `200MB`."
    ]
    keep_float: Annotated[
        str | Iterable[str] | None, "The layers to leave alone: names, globs or parts of names."
    ]
    stress: Annotated[
        bool | None,
        "Whether to cover the lengths, tokens and batches that the samples lack. The default is True.",
    ]
    target: Annotated[
        str | None,
        "Where the result must run: `onnxruntime` (the default), `web` for a browser's CPU, `onnx` for "
        "standard operators only, `openvino`, `webgpu`, `webgpu-fp16`, or `qnn` for Qualcomm's NPUs.",
    ]
    shape: Annotated[
        str | Sequence[int] | Sequence[str] | Mapping[str, Sequence[int]] | None,
        "Fixes the inputs' shapes: `(1, 64)` for each input of two axes, or a dict of shapes by input. "
        "For `qnn`, the default is `batch_size` samples of the data's largest shape.",
    ]
    runtime: Annotated[
        str | None, "The oldest release of ONNX Runtime that must load the result, such as `1.17`."
    ]
    cpu: Annotated[
        Literal["any", "vnni"] | None,
        "`vnni` uses the whole int8 range, which is a little more accurate and gives wrong results on AVX2 "
        "without VNNI. The default is `any`.",
    ]
    tune_for: Annotated[
        PathLike | None,
        "The processor to be fast on: a file that `tune` wrote on it, or its class, `avx2`, `avx512`, "
        "`vnni`, `amx`, `arm` or `wasm`. The default is this machine's class.",
    ]


class CompareKeywords(DataKeywords, MeasuringKeywords, total=False):
    """The keywords of `compare`."""

    target: Annotated[
        str | None,
        "Where `b` is run, named as for `quantize`: `openvino`, `webgpu` or `qnn`. "
        "The default is ONNX Runtime's CPU kernels.",
    ]


class Keywords(SearchKeywords, MeasuringKeywords, DataKeywords, total=False):
    """The keywords of `quantize`, `analyze` and `calibrate`, so that one set of options serves all three."""


@dataclass(frozen=True)
class Keyword:
    """One keyword. Every one may be None, which means that it was not given."""

    name: str
    annotation: object
    meaning: str


def keywords_of(declaration: type) -> list[Keyword]:
    """List the keywords of one of this module's TypedDicts, in order."""
    keywords = []
    for name, annotated in declaration.__annotations__.items():
        annotation, meaning = get_args(annotated)
        keywords.append(Keyword(name, annotation, meaning))
    return keywords


def with_keywords(job: Callable[P, R]) -> Callable[P, R]:
    """Spell out a job's `**options: Unpack[...]` in its signature and its docstring, and refuse any other.

    Args:
        job: A function whose last parameter is annotated so.

    Returns:
        The same job, which raises InputError for an unknown keyword before it does anything else.
    """
    signature = inspect.signature(job)
    *parameters, options = signature.parameters.values()
    (declaration,) = get_args(options.annotation)
    keywords = keywords_of(declaration)
    for keyword in keywords:
        parameters.append(
            inspect.Parameter(
                keyword.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=keyword.annotation
            )
        )
    known = [parameter.name for parameter in parameters]

    @functools.wraps(job)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        for name in kwargs:
            if name not in known:
                raise _unknown_keyword(job.__name__, name, known)
        return job(*args, **kwargs)

    vars(checked)["__signature__"] = signature.replace(parameters=parameters)
    checked.__doc__ = f"{inspect.getdoc(job)}\n\n{_docstring_section(keywords)}"
    return checked


def _docstring_section(keywords: Iterable[Keyword]) -> str:
    lines = ["Keyword Args:"]
    for keyword in keywords:
        entry = f"{keyword.name}: {keyword.meaning}"
        lines += textwrap.wrap(entry, _DOCSTRING_WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8)
    return "\n".join(lines)


def _unknown_keyword(job: str, name: str, known: Collection[str]) -> InputError:
    problem = f"`{job}` has no option {name!r}."
    if name in Keywords.__annotations__:
        return InputError(f"{problem} It steers the search of `quantize`, so leave it out.")
    nearest = difflib.get_close_matches(name, known, n=1)
    if nearest:
        return InputError(f"{problem} Did you mean {nearest[0]!r}?")
    return InputError(f"{problem} help(bitwright.{job}) lists those that it has.")

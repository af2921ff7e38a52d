"""The files that a job reads, which none of its outputs may replace."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from bitwright.data.sources import sample_files
from bitwright.jobs.options import Request
from bitwright.model.model import Model
from bitwright.sources.folder import companions
from bitwright.sources.resolve import Source
from bitwright.sources.sentence_modules import module_files
from bitwright.support.cache import entry_path
from bitwright.support.errors import InputError
from bitwright.support.files import PathLike

# More than is copied into a result, since a file of such a name is likely the model's, whoever reads it.
_LIKELY_THE_MODELS = re.compile(
    r"\w*config[\w-]*\.json|[\w.]+\.(model|spm|jinja)|(README|LICEN[CS]E|NOTICE)[\w.]*|.*\.safetensors.*"
)


def _model_files(folder: Path) -> list[Path]:
    """The configs, tokenizer and checkpoint in a folder, and the files of sentence-transformers' modules."""
    files = [path.name for path in folder.glob("*")]
    names = [*companions(files), *filter(_LIKELY_THE_MODELS.fullmatch, files)]
    with suppress(InputError):  # beside a lone graph, a modules.json may be anybody's
        names += module_files(folder)
    return [folder / name for name in names]


def _beside_model(model: Any, source: Source) -> tuple[Path, ...]:
    """What was read with the graph, or to make it."""
    named = getattr(model, "name_or_path", None) or model
    given = [Path(x) for x in (named, source.data_options.tokenizer) if isinstance(x, str | os.PathLike)]
    homes = [path if os.path.isdir(path) else path.parent for path in given if os.path.exists(path)]  # noqa: PTH110, PTH112 - a hub id may be too long for a path
    homes += [home.absolute().parent for home in homes if home.absolute().name == "onnx"]
    files = (file for home in {*homes, source.folder} if home for file in _model_files(home))
    return tuple(filter(os.path.isfile, (*given, *source.originals, *files)))


def input_files(
    given: object, source: Source, model: Model, data: object, request: Request
) -> tuple[PathLike, ...]:
    """As whole paths, which still hold after a change of directory.

    The data may be a folder. The entries of a cache, which may be yet to come, are given as one pattern.
    """
    function = request.metric.evaluate or request.metric.metric
    code = function.rpartition(":")[0] if isinstance(function, str) else None
    listed = [data]
    if isinstance(data, list | tuple):  # of images, perhaps
        listed = [x for x in data if isinstance(x, str | os.PathLike) and os.path.isfile(x)]  # noqa: PTH113
    named = (
        *request.calibrations,
        request.plan_file,
        code,
        *listed,
        *model.files,
        *_beside_model(given, source),
    )
    paths = [x for x in named if isinstance(x, str | os.PathLike) and os.path.exists(x)]  # noqa: PTH110 - a text may be too long for a path
    if request.cache is not None:
        paths.append(entry_path(request.cache, "*"))
    return tuple(str(Path(path).absolute()) for path in paths)


def each_file(inputs: Iterable[PathLike]) -> Iterator[Path]:
    """With a folder of data opened out, which is put off until an output is in the way."""
    for path in map(Path, inputs):
        yield from sample_files(path) if path.is_dir() else [path]

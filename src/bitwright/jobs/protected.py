"""The files that a job reads, which none of its outputs may replace.

A path is tested with `os.path`, since `pathlib` raises on a text or a hub id that is too long for one.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from bitwright.data.sources import sample_files
from bitwright.data.voice.styles import style_files
from bitwright.jobs.options import Request
from bitwright.model.model import Model
from bitwright.sources.folder import companions
from bitwright.sources.sentence.modules import module_files
from bitwright.sources.source import Source
from bitwright.support.cache import entry_path
from bitwright.support.errors import InputError
from bitwright.support.files import PathLike

# More than is copied into a result, since a file of such a name is likely the model's, whoever reads it.
_LIKELY_THE_MODELS = re.compile(
    r"\w*config[\w-]*\.json|[\w.]+\.(model|spm|jinja)|(README|LICEN[CS]E|NOTICE)[\w.]*|.*\.safetensors.*"
)


def input_files(
    named: object, source: Source, model: Model, data: object, request: Request
) -> tuple[PathLike, ...]:
    """List what a job reads.

    Args:
        named: The model, as the caller gave it.
        source: What that turned out to be.
        model: Its loaded graphs.
        data: As the caller gave it.
        request: Names the plan, the calibrations, the user's own metric and the cache.

    Returns:
        Absolute paths, which still hold after a change of directory. The data may be a folder. The entries
        of a cache, which may be yet to come, are given as one pattern.
    """
    named_by_options = [*request.calibrations, request.plan_file, request.costs_file, _metric_file(request)]
    paths = _paths_among(named_by_options, os.path.exists)
    if isinstance(data, list | tuple):  # of images, perhaps
        paths += _paths_among(data, os.path.isfile)
    else:
        paths += _paths_among([data], os.path.exists)
    paths += model.files
    if source.data_options.voices is not None:
        paths += style_files(Path(source.data_options.voices))
    paths += _read_with_model(named, source)
    if request.cache is not None:
        paths.append(entry_path(request.cache, "*"))
    return tuple(str(path.absolute()) for path in paths)


def each_file(inputs: Iterable[PathLike]) -> Iterator[Path]:
    """Yield the inputs, with a folder of data opened out. That is put off until an output is in the way."""
    for path in map(Path, inputs):
        if path.is_dir():
            yield from sample_files(path)
        else:
            yield path


def _paths_among(values: Iterable[object], test: Callable[[PathLike], bool]) -> list[Path]:
    return [Path(value) for value in values if isinstance(value, str | os.PathLike) and test(value)]


def _metric_file(request: Request) -> str | None:
    """The FILE of a function that is named as FILE:NAME."""
    function = request.metric.evaluate or request.metric.metric
    if isinstance(function, str):
        return function.rpartition(":")[0]
    return None


def _read_with_model(named: object, source: Source) -> list[Path]:
    """The files that were read with the graphs, or to make them."""
    origin = getattr(named, "name_or_path", None) or named  # a loaded model remembers its folder
    given = _paths_among([origin, source.data_options.tokenizer], os.path.exists)
    files = [*given, *source.originals]
    folders = []
    for path in given:
        folder = path if path.is_dir() else path.parent
        folders.append(folder)
        if folder.absolute().name == "onnx":
            folders.append(folder.absolute().parent)
    if source.folder:
        folders.append(source.folder)
        files += [source.folder / name for name in source.driver_files]
    for folder in dict.fromkeys(folders):
        files += _model_files(folder)
    return _paths_among(files, os.path.isfile)


def _model_files(folder: Path) -> list[Path]:
    """The configs, tokenizer and checkpoint in a folder, and the files of sentence-transformers' modules."""
    files = [path.name for path in folder.glob("*")]
    names = companions(files)
    names += [name for name in files if _LIKELY_THE_MODELS.fullmatch(name)]
    with suppress(InputError):  # beside a lone graph, a modules.json may be anybody's
        names += module_files(folder)
    return [folder / name for name in names]

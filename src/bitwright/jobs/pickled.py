"""What a pickled `Result` keeps of its float model: plain values, so that it names no private class."""

from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NotRequired, TypedDict

from bitwright.model.drivers.base import ONLY_GRAPH, Driver
from bitwright.model.drivers.catalog import DRIVERS
from bitwright.records.data_options import Config, DataOptions
from bitwright.records.generation import DECODER, ENCODER
from bitwright.sources.source import Source

State = Mapping[str, Any]
"""A result's attributes, as whichever release pickled them."""


class _StoredOptions(TypedDict):
    pooling: str | None
    model_config: Config | None
    generation_config: Config | None
    voice_config: NotRequired[Config | None]


class StoredSource(TypedDict):
    """All that saving a result needs to know of its source."""

    graphs: tuple[Path, ...]
    stems: list[str]
    """Those of the driver's roles, by which it is found again."""
    driver_files: tuple[str, ...]
    folder: Path | None
    name: str
    options: _StoredOptions
    genai_config: NotRequired[Config | None]


def stored_source(source: Source) -> StoredSource:
    """Reduce a result's source to what its pickle holds."""
    options = source.data_options
    return {
        "graphs": source.graphs,
        "stems": _stems(source.driver),
        "driver_files": source.driver_files,
        "folder": source.folder,
        "name": source.name,
        "options": {
            "pooling": options.pooling,
            "model_config": options.model_config,
            "generation_config": options.generation_config,
            "voice_config": options.voice_config,
        },
        "genai_config": source.genai_config,
    }


def restored_attributes(state: State) -> dict[str, object]:
    """Give a result's attributes, from a pickle of this release or of an earlier one."""
    attributes = dict(state)
    encoder = attributes.pop("_encoder", None)  # release 0.1's name for the one graph before `model`
    attributes.setdefault("_earlier", () if encoder is None else (encoder,))

    stored = attributes["_source"]
    if isinstance(stored, SimpleNamespace):  # the first release pickled the source whole
        stored = _from_tuple(stored.onnx, stored.reading.pooling, stored.folder, stored.name)
    elif isinstance(stored, tuple):
        stored = _from_tuple(*stored)
    attributes["_source"] = _restored_source(stored)
    return attributes


def _stems(driver: type[Driver]) -> list[str]:
    return [role.stem for role in driver.roles]


def _restored_source(stored: StoredSource) -> Source:
    # Of the drivers with the same roles, the last is the one that loads a model before its data is seen.
    drivers = [driver for driver in DRIVERS if _stems(driver) == stored["stems"]]
    return Source(
        graphs=stored["graphs"],
        data_options=DataOptions(**stored["options"]),
        folder=stored["folder"],
        name=stored["name"],
        data=None,
        driver=drivers[-1],
        driver_files=stored["driver_files"],
        genai_config=stored.get("genai_config"),
    )


def _from_tuple(
    graph: Path,
    pooling: str | None,
    folder: Path | None,
    name: str,
    decoders: tuple[Path, ...] = (),
    model_config: Config | None = None,
    generation_config: Config | None = None,
) -> StoredSource:
    """Release 0.1 kept these values, and the last three only of an encoder with a decoder."""
    return {
        "graphs": (graph, *decoders),
        "stems": [ENCODER, DECODER] if decoders else [ONLY_GRAPH.stem],
        "driver_files": (),
        "folder": folder,
        "name": name,
        "options": {"pooling": pooling, "model_config": model_config, "generation_config": generation_config},
    }

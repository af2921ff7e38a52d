"""What a pickled `Result` keeps of its float model: plain values, so that it names no private class."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

from bitwright.model.drivers.catalog import DRIVERS
from bitwright.records import DataOptions
from bitwright.records.generation import DECODER, ENCODER
from bitwright.sources.resolve import Source

_KEPT_OPTIONS = ("pooling", "model_config", "generation_config")


def stored(source: Source) -> dict[str, object]:
    """All that saving a result needs to know of its source."""
    return {
        "graphs": source.graphs,
        "stems": [role.stem for role in source.driver.roles],
        "folder": source.folder,
        "name": source.name,
        "options": {name: getattr(source.data_options, name) for name in _KEPT_OPTIONS},
    }


def restored(state: dict[str, Any]) -> dict[str, Any]:
    """A result's attributes, from a pickle of this release or of an earlier one."""
    attributes = dict(state)
    encoder = attributes.pop("_encoder", None)
    attributes.setdefault("_earlier", () if encoder is None else (encoder,))

    fields = attributes["_source"]
    if isinstance(fields, SimpleNamespace):  # the first release pickled the source whole
        fields = _from_tuple(fields.onnx, fields.reading.pooling, fields.folder, fields.name)
    elif isinstance(fields, tuple):
        fields = _from_tuple(*fields)
    driver = next(kind for kind in reversed(DRIVERS) if [role.stem for role in kind.roles] == fields["stems"])
    options = DataOptions(**fields["options"])
    attributes["_source"] = Source(
        fields["graphs"], options, fields["folder"], fields["name"], None, driver=driver
    )
    return attributes


def _from_tuple(
    graph: Path,
    pooling: str | None,
    folder: Path | None,
    name: str,
    decoders: tuple[Path, ...] = (),
    model_config: object = None,
    generation_config: object = None,
) -> dict[str, object]:
    """Release 0.1 kept these values, and the last three only of an encoder with a decoder."""
    return {
        "graphs": (graph, *decoders),
        "stems": [ENCODER, DECODER] if decoders else ["model"],
        "folder": folder,
        "name": name,
        "options": {"pooling": pooling, "model_config": model_config, "generation_config": generation_config},
    }

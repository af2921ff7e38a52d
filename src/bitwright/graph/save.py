"""Turns a model that leans on the store into one that stands alone, and writes it."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import onnx

from bitwright.files import atomic_paths
from bitwright.graph import protos
from bitwright.graph.tensors import INLINE_BYTES
from bitwright.scratch import PAGE, Scratch


def embed_weights(model: onnx.ModelProto, scratch: Scratch) -> onnx.ModelProto:
    for tensor in filter(protos.is_external, protos.all_tensors(model)):
        where = protos.placement(tensor)
        protos.embed(tensor, scratch.read(int(where.get("offset", 0)), int(where["length"])))
    return model


def standalone_bytes(model: onnx.ModelProto) -> int:
    """The size of the model's file once its weights are embedded, to within a few bytes a tensor."""
    outside = [protos.placement(t) for t in protos.all_tensors(model) if protos.is_external(t)]
    return int(model.ByteSize()) + sum(int(where["length"]) for where in outside)


def save(model: onnx.ModelProto, path: Path, external: bool, beside: Mapping[Path, bytes]) -> None:
    """Write the model and the files `beside` it, all or none. The model is moved into place last."""
    if not external:
        contents = {**beside, path: model.SerializeToString(deterministic=True)}
        with atomic_paths(*contents) as temporary:
            for target, raw in zip(temporary, contents.values(), strict=True):
                target.write_bytes(raw)
        return
    # Named after its content, a new data file never overwrites the one that an earlier model still needs.
    digest = hashlib.sha256()
    for tensor in model.graph.initializer:
        digest.update(tensor.raw_data)
    data = path.with_name(f"{path.name}.{digest.hexdigest()[:12]}.data")
    with atomic_paths(data, *beside, path) as (weights, *others, graph):
        graph.write_bytes(_write_weights(model, weights, data.name).SerializeToString(deterministic=True))
        for target, raw in zip(others, beside.values(), strict=True):
            target.write_bytes(raw)


def _write_weights(model: onnx.ModelProto, path: Path, location: str) -> onnx.ModelProto:
    light = protos.copy_of(model)
    with path.open("wb") as file:
        for tensor in light.graph.initializer:
            if len(raw := tensor.raw_data) >= INLINE_BYTES:
                file.write(bytes(-file.tell() % PAGE))
                protos.place(tensor, location, file.tell(), len(raw))
                file.write(raw)
    return light

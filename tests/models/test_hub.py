"""Models in the hub's cache, and which of a repository's files are fetched."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

from bitwright import InputError
from bitwright.graph.external import data_files

COMMIT = "c" * 40


def save_external(path, location):
    model = parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }'
    )
    model.graph.initializer.append(numpy_helper.from_array(np.eye(64, dtype=np.float32), "w"))
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=location)
    return onnx.load(path, load_external_data=False)


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def test_external_data_in_the_store_that_a_caches_repositories_share(tmp_path):
    """A snapshot links to the repository's blobs, and those to CACHE/blobs/XX/HASH."""
    home = tmp_path / "hub/models--owner--name"
    graph = home / "snapshots" / COMMIT / "onnx/model.onnx"
    model = save_external(tmp_path / "made/model.onnx", "model.onnx_data")
    for name, prefix in (("model.onnx", "0a"), ("model.onnx_data", "f3")):
        stored = tmp_path / "hub/blobs" / prefix / (prefix * 32)
        stored.parent.mkdir(parents=True)
        (tmp_path / "made" / name).rename(stored)
        link(home / "blobs" / prefix, stored)
        link(graph.with_name(name), home / "blobs" / prefix)
    assert data_files(model, graph) == {"model.onnx_data": stored}
    (home / "blobs/f3").unlink()
    link(home / "blobs/f3", stored.rename(tmp_path / "hub/elsewhere"))
    with pytest.raises(InputError, match="outside its own folder"):
        data_files(model, graph)

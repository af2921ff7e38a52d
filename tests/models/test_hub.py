"""Models in the hub's cache, and which of a repository's files are fetched."""

import shutil

import huggingface_hub
import numpy as np
import onnx
import pytest
from models.tiny import put
from onnx import numpy_helper, parser

from bitwright import InputError
from bitwright.graph.external import data_files
from bitwright.models import sources
from bitwright.records import Reading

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


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A folder that stands in for the hub. Returns it, and a function that lists what a fetch brings."""
    remote, snapshot = tmp_path / "remote", tmp_path / COMMIT

    def listed(folder):
        return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())

    def download(repo, name, revision):
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copyfile(remote / name, snapshot / name)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo, revision: listed(remote))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(sources.export, "require_torch", lambda name: None)
    return remote, lambda: listed(sources._fetch("owner/name"))


def test_a_graphs_data_is_fetched_whatever_its_name_and_no_other_graph(repository):
    remote, fetched = repository
    save_external(remote / "onnx/model.onnx", "weights[0].bin")
    for name in ("config.json", "model.safetensors", "onnx/model.onnx.old", "onnx/model_q4.onnx"):
        put(remote / name, {})
    assert fetched() == ["config.json", "onnx/model.onnx", "onnx/weights[0].bin"]


def test_the_indexed_shards_and_the_modules_are_fetched_and_no_quantized_graph(repository):
    remote, fetched = repository
    shards = [f"model.safetensors-0000{number}-of-00002.safetensors" for number in (1, 2)]
    wanted = ["2_Dense/config.json", "2_Dense/model.safetensors", "config.json", *shards]
    for name in (
        *wanted,
        "model_fp16.safetensors",
        "onnx/model_qint8.onnx",
        "int4/model.onnx",
        "3_Old/config.json",
    ):
        put(remote / name, {})
    put(remote / "modules.json", [{"path": "2_Dense", "type": "sentence_transformers.models.Dense"}])
    put(remote / "model.safetensors.index.json", {"weight_map": dict(enumerate(shards))})
    assert fetched() == [*wanted, "model.safetensors.index.json", "modules.json"]
    put(remote / "model.safetensors.index.json", {"weight_map": {"w": "../elsewhere.safetensors"}})
    with pytest.raises(InputError, match="lacks the shard"):
        fetched()


def test_a_model_opens_offline_though_the_cache_has_only_some_of_its_files(tmp_path, monkeypatch):
    home = tmp_path / "models--owner--name"
    save_external(home / "snapshots" / COMMIT / "model.onnx", "model.onnx_data")
    (home / "refs").mkdir()
    (home / "refs/main").write_text(COMMIT)
    files = {name: {"size": 1, "blob_id": "b" * 40} for name in ("model.onnx", "pytorch_model.bin")}
    put(home / "trees" / f"{COMMIT}.json", {"format_version": 1, "files": files})
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with sources.resolve_model("owner/name", None, Reading()) as source:
        assert source.onnx == home / "snapshots" / COMMIT / "model.onnx"
    with (
        pytest.raises(InputError, match="did not give it"),
        sources.resolve_model("owner/other", None, Reading()),
    ):
        pass

"""Models in the hub's cache, and which of a repository's files are fetched."""

import shutil
from pathlib import Path

import huggingface_hub
import huggingface_hub.constants
import numpy as np
import onnx
import pytest
from data.samples import bert_folder
from models.tiny import put
from onnx import numpy_helper, parser

from bitwright import InputError
from bitwright.graph.external import data_files
from bitwright.jobs.result import check_output
from bitwright.model.drivers.base import Driver
from bitwright.records import DataOptions
from bitwright.sources import hub_files
from bitwright.sources.resolve import resolve_model
from bitwright.sources.source import Source
from bitwright.support.hub import download, hub_file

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


def listed(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """Where owner/name lies in an empty cache."""
    home = tmp_path / "hub/models--owner--name"
    (home / "refs").mkdir(parents=True)
    (home / "refs/main").write_text(COMMIT)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(home.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return home / "snapshots" / COMMIT


@pytest.fixture
def repository(snapshot, tmp_path, monkeypatch):
    """A folder that stands in for the hub. Returns it, and a function that lists what a fetch brings."""
    remote = tmp_path / "remote"

    def copy_file(repo, name, revision):
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copyfile(remote / name, snapshot / name)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo, revision: listed(remote))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", copy_file)
    monkeypatch.setattr(hub_files, "require_torch", lambda name: None)
    rounds = hub_files.rounds_for_model("owner/name", Source((), DataOptions(), None, "name", None))
    return remote, lambda: listed(download("owner/name", *rounds))


def resolved(name, data=None, **options):
    with resolve_model(name, data, DataOptions(**options)) as source:
        return source


def test_a_graphs_data_is_fetched_whatever_its_name_and_no_other_graph(repository):
    remote, fetched = repository
    save_external(remote / "onnx/model.onnx", "weights[0].bin")
    for name in ("config.json", "model.safetensors", "onnx/model.onnx.old", "onnx/model_q4.onnx"):
        put(remote / name, {})
    assert fetched() == ["config.json", "onnx/model.onnx", "onnx/weights[0].bin"]


def test_all_that_a_driver_finds_is_fetched(repository, monkeypatch):
    remote, fetched = repository
    wanted = ["a.onnx", "b.onnx", "symbols.txt"]
    monkeypatch.setattr(Driver, "find", lambda files: wanted)
    for name in ("a", "b", "other"):
        save_external(remote / f"{name}.onnx", f"{name}.bin")
    put(remote / "symbols.txt", {})
    assert fetched() == sorted([*wanted, "a.bin", "b.bin"])


def test_the_indexed_shards_and_the_modules_are_fetched_and_no_quantized_graph(repository):
    remote, fetched = repository
    shards = [f"model.safetensors-0000{number}-of-00002.safetensors" for number in (1, 2)]
    wanted = ["1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors", "config.json"]
    wanted += shards
    for name in (
        *wanted,
        "model_fp16.safetensors",
        "onnx/model_qint8.onnx",
        "int4/model.onnx",
        "3_Old/config.json",
    ):
        put(remote / name, {})
    modules = [{"path": x, "type": f"sentence_transformers.models.{x[2:]}"} for x in ("1_Pooling", "2_Dense")]
    put(remote / "modules.json", modules)
    put(remote / "model.safetensors.index.json", {"weight_map": dict(enumerate(shards))})
    assert fetched() == [*wanted, "model.safetensors.index.json", "modules.json"]
    put(remote / "model.safetensors.index.json", {"weight_map": {"w": "../elsewhere.safetensors"}})
    with pytest.raises(InputError, match="lacks the shard"):
        fetched()


def test_offline_the_clients_own_list_says_whether_the_cache_is_whole(snapshot):
    save_external(snapshot / "model.onnx", "model.onnx_data")
    with pytest.raises(InputError, match=f"may hold only some.*{COMMIT}"):
        resolved("owner/name")
    assert resolved(snapshot).graphs[0] == snapshot / "model.onnx"
    names = ("model.onnx", "model.onnx_data", "pytorch_model.bin")
    files = {name: {"size": 1, "blob_id": "b" * 40} for name in names}
    put(snapshot.parents[1] / "trees" / f"{COMMIT}.json", {"format_version": 1, "files": files})
    assert resolved("owner/name").graphs[0] == snapshot / "model.onnx"
    with pytest.raises(InputError, match="did not give it"):
        resolved("owner/other")


def test_offline_what_was_fetched_opens_unless_a_file_is_gone(repository, snapshot, monkeypatch):
    remote, fetched = repository
    save_external(remote / "model.onnx", "model.onnx_data")
    put(remote / "config_sentence_transformers.json", {"prompts": {"q": "w1 "}, "default_prompt_name": "q"})
    put(remote / "pytorch_model.bin", {})
    fetched()
    monkeypatch.setattr(huggingface_hub, "list_repo_files", huggingface_hub.HfApi().list_repo_files)
    assert resolved("owner/name").data_options.prompt == "w1 "
    (snapshot / "config_sentence_transformers.json").unlink()
    with pytest.raises(InputError, match=r"lacks config_sentence_transformers\.json"):
        resolved("owner/name")


def test_one_file_of_a_repository_comes_with_its_data_and_its_own_configs(repository, snapshot, tmp_path):
    remote, _ = repository
    for language in ("de", "en"):
        save_external(remote / f"voices/{language}/onnx/low.onnx", "low.bin")
        put(remote / f"voices/{language}/config.json", {"model_type": language})
    with pytest.raises(InputError, match=r"as in owner/name/voices/de/onnx/low\.onnx"):
        resolved("owner/name")
    with pytest.raises(InputError, match=r"nearest ONNX files are: 'voices/en/onnx/low\.onnx'"):
        resolved("owner/name/voices/en/low.onnx")
    for name in ("name/{}", "name/{}@v1", "name@v1/{}"):
        source = resolved("owner/" + name.format("voices/en/onnx/low.onnx"))
        assert source.data_options.model_config == {"model_type": "en"}
    assert listed(snapshot) == [
        f"voices/en/{name}" for name in ("config.json", "onnx/low.bin", "onnx/low.onnx")
    ]
    assert source.usual_output == Path("low.quantized.onnx")
    with pytest.raises(InputError, match="hub's cache"):
        check_output(source, source.graphs[0].with_name("small.onnx"), (), 0)


def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    assert hub_file("models/new/typo.onnx") is None


def test_bad_input_is_found_before_the_weights_are_fetched(repository, snapshot, tmp_path):
    remote, _ = repository
    put(bert_folder(remote) / "config.json", {})
    put(remote / "model.safetensors", {})
    (tmp_path / "texts.csv").write_text("text,label\nw1 w2 w3,0\nw4 w5 w6,1\n")
    with pytest.raises(InputError, match="review"):
        resolved("owner/name", tmp_path / "texts.csv", text_column="review")
    put(remote / "config.json", {"auto_map": {"AutoModel": "mine.BertModel"}})
    with pytest.raises(InputError, match="its own code"):
        resolved("owner/name")
    assert "model.safetensors" not in listed(snapshot)

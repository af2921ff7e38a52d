"""The benchmarks fetch their data, keep their results, and stand on bitwright's public names alone."""

import ast
import dataclasses
import importlib
import io
import json
import subprocess
import sys
import tarfile
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from bitwright.stages.tune.synthetic import Graph

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
# These measure parts of the implementation, and so import them.
OF_INTERNALS = {"ablations.py", "boosting.py", "cost_model.py", "reading.py", "rules.py", "tensors.py"}
CRANFIELD = {
    "documents": b"<doc><docno>1</docno><title>a\nwing</title><text> its\n  lift .</text></doc>\n"
    b"<doc><docno>2</docno><title></title><text></text></doc>",
    "queries": b"<xml><top><num> 4</num><title>\r\nwhat\r\nlift\r\n</title></top></xml>",
    "judgments": b"1 0 1 3\r\n1 0 2 0\r\n",
}


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


@pytest.fixture
def server(tmp_path):
    """Serves tmp_path/site."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def serve_cranfield(fetch_data, site):
    source = fetch_data.SOURCES["cranfield"]
    commit = site / source.repository / "raw" / source.commit
    commit.mkdir(parents=True)
    for name, path in source.paths.items():
        (commit / path).write_bytes(CRANFIELD[name])
    return source


def test_files_are_fetched_converted_and_credited(load, server, tmp_path):
    fetch_data = load("fetch_data")
    source = serve_cranfield(fetch_data, tmp_path / "site")
    data = tmp_path / "data"
    fetch_data.fetch(
        dataclasses.replace(source, sha256=fetch_data.digest(CRANFIELD)), data / "cranfield", server
    )
    public = load("suite.data")
    assert public.read_cranfield(data, "docs") == ["its lift .", ""]
    assert public.read_cranfield(data, "queries") == ["what lift"]
    assert public.read_relevance(data, 1, 2).tolist() == [[1, 0]]
    assert "Cleverdon" in (data / "cranfield" / "SOURCE.md").read_text()
    assert [path.name for path in data.iterdir()] == ["cranfield"]


def test_photographs_come_from_an_archive(load, server, tmp_path):
    fetch_data = load("fetch_data")
    source = fetch_data.SOURCES["imagenet"]
    photograph = io.BytesIO()
    Image.new("L", (50, 30)).save(photograph, "JPEG")
    files = dict.fromkeys(["n02_potter's_wheel.JPEG", "n01_tench.JPEG"], photograph.getvalue())
    archives = tmp_path / "site" / source.repository / "archive"
    archives.mkdir(parents=True)
    with tarfile.open(archives / f"{source.commit}.tar.gz", "w:gz") as archive:
        for name, content in (files | {"README.md": b"text"}).items():
            member = tarfile.TarInfo(f"top/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    folder = tmp_path / "imagenet"
    fetch_data.fetch(dataclasses.replace(source, sha256=fetch_data.digest(files)), folder, server)
    assert sorted(path.name for path in folder.glob("*.jpg")) == ["000_n01.jpg", "001_n02.jpg"]
    with Image.open(folder / "000_n01.jpg") as converted:
        assert (converted.size, converted.mode) == ((256, 256), "RGB")


def test_a_missing_or_changed_download_leaves_no_folder(load, server, tmp_path):
    fetch_data = load("fetch_data")
    folder = tmp_path / "cranfield"
    with pytest.raises(SystemExit, match=r"Cannot fetch .*404"):
        fetch_data.fetch(fetch_data.SOURCES["cranfield"], folder, server)
    with pytest.raises(SystemExit, match="not those of commit"):
        fetch_data.fetch(serve_cranfield(fetch_data, tmp_path / "site"), folder, server)
    assert not folder.exists()
    with pytest.raises(SystemExit, match="make bench-data"):
        load("suite.data").read_cranfield(tmp_path, "docs")


def test_a_result_is_reused_until_it_or_what_it_needs_is_made_again(load, tmp_path):
    results = partial(load("common").Results, tmp_path)
    assert results().keep("model", lambda _: 1) == 1
    assert results().keep("score", lambda _: 10, needs=["model"]) == 10
    assert results().keep("model", lambda _: 2) == 1
    assert results().keep("score", lambda _: 20, needs=["model"]) == 10
    time.sleep(0.02)  # a file's time is coarser than the clock
    again = results(again=True)
    assert again.keep("model", lambda _: 3) == 3
    assert again.keep("model", lambda _: 4) == 3
    assert results().keep("score", lambda _: 30, needs=["model"]) == 30


def test_a_failed_command_is_shown_and_not_kept(load, tmp_path):
    common = load("common")
    command = [sys.executable, "-c", "raise SystemExit('the reason')"]
    with pytest.raises(common.CommandError, match="ends:\nthe reason"):
        common.Results(tmp_path).keep("model", lambda folder: common.watch(command, folder / "log.txt"))
    assert common.Results(tmp_path).keep("model", lambda _: 1) == 1


def test_a_classifiers_drops(load):
    reference = np.array([[0.9, 0.1], [0.6, 0.4]])
    predictions = np.array([[0.8, 0.2], [0.3, 0.7]])
    accuracy = load("suite.scores").Classification().compare(predictions, reference, np.array([0, 0]))
    assert accuracy == pytest.approx({"expected": 100 * 0.2 / 1.5, "labelled": 50, "agreement": 0.5})


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
def test_a_built_case_is_quantized_scored_and_printed(load, tmp_path):
    graph = Graph()
    hidden = graph.op("Relu", graph.linear("x", 256, 256))
    model, samples = graph.finish(graph.linear(hidden, 256, 4), graph.random(64, 256))
    case = tmp_path / "vit"
    case.mkdir()
    onnx.save(model, case / "model.onnx")
    np.savez(case / "calib.npz", **samples)
    np.savez(case / "test.npz", **samples, label=np.arange(64) % 4)
    command = [sys.executable, BENCHMARKS / "models.py", "vit", "--only", "ort_dynamic"]
    command += ["--work", tmp_path, "--results", tmp_path / "results"]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert table.splitlines()[2].startswith("| vit | `ort_dynamic` | ")
    kept = tmp_path / "results" / "models" / "vit"
    assert json.loads((kept / "ort_dynamic.accuracy" / "result.json").read_text())["agreement"] > 0.9
    assert json.loads((kept / "costs.ort_dynamic" / "result.json").read_text())["ort_dynamic"]["smaller"] > 3


def test_benchmarks_import_no_internals():
    imported = set()
    for script in BENCHMARKS.rglob("*.py"):
        if script.name in OF_INTERNALS:
            continue
        for node in ast.walk(ast.parse(script.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                imported.add(node.module)
            elif isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
    imported.discard("bitwright.stages.tune.synthetic")  # it makes models to measure on, and is not measured
    imported.discard("bitwright.boost.dask")  # it is public
    assert [name for name in imported if name.startswith("bitwright.")] == []

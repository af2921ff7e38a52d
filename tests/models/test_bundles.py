"""What holds for every bundle, and for a model of any number of graphs."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import mlp, run
from models.tiny import REPORT, put

from bitwright import InputError, OutputError
from bitwright.bundles.base import Contents
from bitwright.bundles.catalog import BUNDLES, bundle_for
from bitwright.jobs import pickled
from bitwright.model.drivers.base import Driver, Role
from bitwright.model.drivers.catalog import DRIVERS
from bitwright.records import DataOptions
from bitwright.sources.resolve import resolve_model

SUFFIX = ".notes"


class ThreeGraphs(Driver):
    roles = (Role("first", "first"), Role("second", "second"), Role("third", "third"))

    @classmethod
    def find(cls, files):
        wanted = [*(f"{role.stem}-v1.onnx" for role in cls.roles), "symbols.txt"]
        return wanted if set(wanted) <= set(files) else []


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """A model of one graph, a model of three, and three under the names of a transducer's."""
    for module in ("sources.graph_files", "jobs.pickled"):
        monkeypatch.setattr(f"bitwright.{module}.DRIVERS", (ThreeGraphs, *DRIVERS))
    put(tmp_path / "one/config.json", {})
    onnx.save(mlp().model(), tmp_path / "one/model.onnx", save_as_external_data=True, location="weights")
    for name in ("symbols.txt", "private.txt"):
        put(tmp_path / "three" / name, name)
    for seed, role in enumerate(ThreeGraphs.roles):
        onnx.save(mlp(seed).model(), tmp_path / f"three/{role.stem}-v1.onnx")
    put(tmp_path / "transducer/tokens.txt", "<blk> 0")
    for seed, stem in enumerate(("encoder", "decoder", "joiner")):
        onnx.save(mlp(seed).model(), tmp_path / f"transducer/{stem}.onnx")
    return tmp_path / "one", tmp_path / "three", tmp_path / "transducer"


def resolved(folder):
    with resolve_model(folder, None, DataOptions()) as source:
        return source


def files_below(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def contents_for(source):
    graphs = [mlp(10 + number).model() for number in range(len(source.driver.roles))]
    return Contents(graphs, {SUFFIX: b"notes"}, REPORT)


@pytest.mark.parametrize("kind", BUNDLES)
def test_a_bundle_checks_its_place_and_writes_what_it_names(kind, folders, tmp_path):
    cases = [(resolved(folder), name) for folder in folders for name in ("out", "out.onnx")]
    genai_config = {"model": {"decoder": {}}}
    cases.append((replace(cases[0][0], genai_config=genai_config), "out"))
    voice = DataOptions(voice_config={"phoneme_id_map": {"a": [1]}})
    cases.append((replace(cases[0][0], data_options=voice, folder=None), "out.onnx"))
    suited = [(source, name) for source, name in cases if kind.suits(source, Path(name))]
    assert suited
    data = mlp().data(4)
    for number, (source, name) in enumerate(suited):
        home = tmp_path / str(number)
        bundle = kind(source, home / name, [SUFFIX])
        with pytest.raises(OutputError, match="no folder"):
            bundle.check(0, ())
        home.mkdir()
        with pytest.raises(OutputError, match="needs about"):
            bundle.check(1 << 62, ())
        with pytest.raises(InputError, match="inside the output"):
            bundle.check(0, [bundle.out / "cache"])
        bundle.check(0, ())
        assert not list(home.iterdir())

        contents = contents_for(source)
        for _ in range(2):  # it replaces its own earlier result
            bundle.write(contents)
            bundle.check(0, ())
        assert [onnx.load(path) for path in bundle.graph_paths] == contents.graphs
        assert Path(f"{bundle.graph_paths[-1]}{SUFFIX}").read_bytes() == b"notes"
        assert files_below(home) <= set(bundle.files_at_risk())

        for graph, copy in zip(source.graphs, bundle.write_float(), strict=True):
            np.testing.assert_array_equal(run(copy, data), run(graph, data))


def test_a_driver_brings_its_own_graphs_and_files(folders, tmp_path):
    source = resolved(folders[1])
    assert [graph.name for graph in source.graphs] == ["first-v1.onnx", "second-v1.onnx", "third-v1.onnx"]
    with pytest.raises(InputError, match="several graphs"):
        bundle_for(source, tmp_path / "out.onnx")

    state = pickle.loads(pickle.dumps({"_source": pickled.stored_source(source)}))
    restored = pickled.restored_attributes(state)["_source"]
    bundle = bundle_for(restored, tmp_path / "out")
    bundle.write(contents_for(restored))
    assert [path.name for path in bundle.graph_paths] == ["first.onnx", "second.onnx", "third.onnx"]
    assert [path.name for path in bundle.out.glob("*.txt")] == ["symbols.txt"]

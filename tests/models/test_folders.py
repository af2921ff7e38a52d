"""Model folders in, and drop-in folders out."""

import errno
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from data.samples import VOCABULARY, bert_folder
from huggingface_hub import ModelCard
from models.tiny import REPORT, check_folder, edit, put, write_folder
from onnx import TensorProto, helper

from bitwright import BitwrightWarning, InputError, OutputError
from bitwright.data.text.tokenizer import Tokenizer
from bitwright.records.data_options import DataOptions
from bitwright.sources.configs import fill_options
from bitwright.sources.graph_files import find_graph
from bitwright.sources.resolve import resolve_model

MODEL = helper.make_model(
    helper.make_graph(
        [helper.make_node("Relu", ["x"], ["y"])],
        "graph",
        *([helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", 4])] for name in "xy"),
    )
)


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


@pytest.fixture
def folder(tmp_path):
    path = bert_folder(tmp_path / "tiny", model_max_length=10**30)
    put(path / "config.json", {"max_position_embeddings": 512, "id2label": {"1": "yes", "0": "no"}})
    put(path / "sentence_bert_config.json", {"max_seq_length": 256})
    put(path / "modules.json", [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}])
    put(path / "1_Pooling/config.json", {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False})
    for name in ("onnx/model_qint8.onnx", "model.safetensors", "private_notes.txt", "modeling.py"):
        put(path / name, "not wanted")
    onnx.save(MODEL, path / "onnx/model.onnx")
    return path


@pytest.fixture
def source(folder):
    with resolve_model(folder, None, DataOptions()) as found:
        yield found


def test_a_folder_fills_in_what_the_user_left_out(folder, source):
    data_options = source.data_options
    assert (source.graphs[0], source.name) == (folder / "onnx/model.onnx", "tiny")
    assert (data_options.pooling, data_options.length_limit, data_options.class_names) == (
        "cls",
        256,
        ("no", "yes"),
    )
    with resolve_model(folder / "onnx/model.onnx", None, DataOptions(pooling="mean")) as single:
        assert (single.folder, single.data_options.pooling, single.data_options.tokenizer) == (
            None,
            "mean",
            str(folder),
        )


def test_a_model_in_memory_is_saved_for_the_while():
    with resolve_model(MODEL, None, DataOptions()) as found:
        assert onnx.load(found.graphs[0]) == MODEL
    assert not found.graphs[0].exists()


@pytest.mark.parametrize(
    ("config", "wanted"),
    [
        ({"size": 224, "crop_pct": 0.875, "feature_extractor_type": "ConvNextFeatureExtractor"}, (256, 224)),
        ({"size": 224}, ((224, 224), None)),
        ({"size": {"shortest_edge": 256}, "crop_size": {"height": 224, "width": 200}}, (256, (224, 200))),
        ({"size": {"shortest_edge": 800, "longest_edge": 1333}}, (800, None)),
    ],
)
def test_image_preprocessing(config, wanted, tmp_path):
    put(tmp_path / "preprocessor_config.json", config | {"image_mean": [0.5, 0.4, 0.3], "resample": 3})
    data_options = fill_options(DataOptions(), tmp_path)
    assert (data_options.resize, data_options.crop, data_options.mean, data_options.resample) == (
        *wanted,
        (0.5, 0.4, 0.3),
        "bicubic",
    )
    assert fill_options(DataOptions(resize=64), tmp_path).crop is None


def test_odd_configs_raise_only_our_errors(folder):
    rng, refused = np.random.default_rng(0), 0
    values = [None, 0, -1, 224, 1e308, "x", [], [1, 2, 3], {}, {"height": 3}, {"a": []}, True, [{"type": 1}]]
    keys = [
        "size",
        "crop_size",
        "crop_pct",
        "image_mean",
        "image_std",
        "resample",
        "rescale_factor",
        "id2label",
        "pretrained_cfg",
    ]
    for _ in range(300):
        for name in ("config.json", "preprocessor_config.json"):
            put(folder / name, {key: values[rng.integers(len(values))] for key in rng.choice(keys, 2)})
        put(folder / "modules.json", values[rng.integers(len(values))] if rng.random() < 0.2 else [])
        try:
            fill_options(DataOptions(), folder)
        except InputError:
            refused += 1
    assert 0 < refused < 300


def test_which_graph_is_taken():
    assert find_graph("m", ["net.onnx", "net_int8.onnx", "net.fp16.onnx"]) == "net.onnx"
    assert find_graph("m", ["config.json", "model.safetensors", "pytorch_model.bin"]) is None
    for files, message in (
        (["onnx/text.onnx", "onnx/vision.onnx"], "several ONNX files"),
        (["onnx/encoder_model.onnx", "onnx/decoder_model.onnx"], "decoder with a cache"),
        (["config.json", "pytorch_model.bin"], "pickle"),
        (["README.md"], "neither"),
        (["en/low/voice.onnx"], "as in m/en/low/voice.onnx"),
    ):
        with pytest.raises(InputError, match=message):
            find_graph("m", files)


def test_refusals(folder, monkeypatch):
    shutil.rmtree(folder / "onnx")
    monkeypatch.setitem(sys.modules, "torch", None)
    for model, message in ((folder, r"bitwright\[torch\]"), ("models/typo.onnx", "no file"), (3, "is a int")):
        with pytest.raises(InputError, match=message), resolve_model(model, None, DataOptions()):
            pass


def test_the_folder_has_the_conventional_files_and_replaces_an_earlier_result(folder, source, tmp_path):
    before, out = contents(folder), tmp_path / "out"
    write_folder(source, out, lambda path: (path.write_text("old"), path.with_name("old.json").touch()))
    assert write_folder(source, out, lambda path: path.write_text("new")) == out / "onnx/model.onnx"
    written = contents(out)
    assert written.pop("onnx/model.onnx") == written.pop("onnx/model_quantized.onnx") == b"new"
    assert set(written) - set(before) == {"tokenizer.json", ".bitwright.json", "README.md"}
    assert {Path(name).name for name in set(before) - set(written)} == {
        *("model.onnx", "model_qint8.onnx", "model.safetensors", "private_notes.txt", "modeling.py")
    }
    assert Tokenizer(out / "tokenizer.json").encode("W7")[0] == [2, VOCABULARY.index("w7"), 3]
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "full"), OutputError)],
)
def test_a_failed_write_leaves_everything_as_it_was(fault, raised, source, tmp_path):
    def fail(path):
        path.write_text("half")
        raise fault

    write_folder(source, tmp_path / "out", lambda path: path.write_text("old"))
    before = contents(tmp_path), sorted(tmp_path.iterdir())
    with pytest.raises(raised):
        write_folder(source, tmp_path / "out", fail)
    assert (contents(tmp_path), sorted(tmp_path.iterdir())) == before


def test_hints_to_transformers_js_name_only_files_that_are_written(folder, source, tmp_path):
    kept = {"free_dimension_overrides": {"batch_size": 1}}
    stale = {"dtype": "q4f16", "use_external_data_format": {"model.onnx": 2}}
    edit(folder / "config.json", **{"transformers.js_config": kept | stale})
    for suffix, more in (("", {}), ("_data", {"dtype": "fp32", "use_external_data_format": True})):
        write_folder(
            source, tmp_path / "out", lambda path, end=suffix: (path.touch(), Path(f"{path}{end}").touch())
        )
        config = json.loads((tmp_path / "out/config.json").read_text())
        assert (config["transformers.js_config"], config["max_position_embeddings"]) == (kept | more, 512)


def test_the_card_gives_the_result_and_claims_none_of_the_float_models(folder, source, tmp_path):
    (folder / "README.md").write_text("---\nlicense: mit\nmodel-index:\n- name: tiny\n---\nIt scores 91.3.\n")
    report = dict(REPORT)
    report["assumed"] = {"prompt": "<img src=x> | [a](b)\n# c", "columns": "text 'private'"}
    cached = shutil.copytree(folder, tmp_path / "models--owner--tiny/snapshots/abc")
    named = replace(source, folder=cached)
    write_folder(named, tmp_path / "out", Path.touch, report)
    card = ModelCard.load(tmp_path / "out/README.md")
    assert card.data.to_dict() == {
        "license": "mit",
        "tags": ["onnx", "quantized"],
        "base_model": "owner/tiny",
        "base_model_relation": "quantized",
    }
    ours, theirs = card.text.split("## The card of the float model")
    assert f"| {report['accuracy']['drop']:.2f}% error, " in ours
    assert "| Prompt | &lt;img src=x&gt; \\| \\[a\\](b) # c |" in ours
    assert ("91.3" in ours, "private" in ours, "It scores 91.3." in theirs) == (False, False, True)


def test_a_users_own_files_are_never_replaced(folder, source, tmp_path):
    write_folder(source, tmp_path / "result", Path.touch)
    put(tmp_path / "result/thesis.json", "mine")
    put(tmp_path / "other/config.json", "mine")
    for out, message in (
        ("result", "thesis.json"),
        ("other", "config.json"),
        ("other/config.json", "is a file"),
        ("tiny", "the model itself"),
        (".", "the model itself"),
    ):
        with pytest.raises(InputError, match=message):
            check_folder(source, tmp_path / out)
    with pytest.raises(OutputError, match="no folder"):
        check_folder(source, tmp_path / "no/such")


def test_only_what_a_loader_reads_is_copied(folder, source, tmp_path):
    wanted = ["target_vocab.json", "source.spm", "generation_config.json", "LICENSE.txt", "LICENSE-APACHE"]
    private = ["deploy_config.json", "config.prod.json", "churn.model", "mail.jinja", "README_internal.md"]
    for name in (*wanted, *private):
        put(folder / name, {})
    write_folder(source, tmp_path / "out", Path.touch)
    assert set(contents(tmp_path / "out")).intersection(wanted + private) == set(wanted)


@pytest.mark.parametrize("name", ["README.md", "config.json", "1_Pooling/config.json", "onnx/model.onnx"])
def test_a_file_that_the_user_changed_is_not_replaced(name, folder, source, tmp_path):
    (folder / "README.md").write_text("The float model.")
    out = tmp_path / "out"
    write_folder(source, out, Path.touch)
    (out / name).write_text("mine")
    before = contents(out)
    with pytest.raises(InputError, match=f"{name} was changed"):
        write_folder(source, out, Path.touch)
    assert contents(out) == before
    (out / name).unlink()
    (out / "onnx/model_quantized.onnx").unlink()  # a hard link, which changes with the model
    write_folder(source, out, Path.touch)


def test_nor_one_that_changes_while_the_result_is_written(source, tmp_path):
    config = tmp_path / "out/config.json"
    write_folder(source, tmp_path / "out", Path.touch)
    with pytest.raises(InputError, match="was changed"):
        write_folder(source, tmp_path / "out", lambda path: (path.touch(), config.write_text("mine")))
    assert config.read_text() == "mine"


def test_a_missing_parent_is_reported_under_the_name_that_was_given(source, tmp_path):
    with pytest.raises(OutputError, match=r"Cannot write \S*no/such: there is no folder"):
        check_folder(source, tmp_path / "no/such")


def earlier_result(out, version):
    put(out / "config.json", {})
    shutil.copyfile(Path(__file__).parent / f"fixtures/manifest_v{version}.json", out / ".bitwright.json")
    return out


def test_a_folder_of_version_one_keeps_what_differs(folder, source, tmp_path):
    out = earlier_result(tmp_path / "out", 1)
    names = ["config.json", "README.md", "vocab.txt", "deploy_config.json", "onnx/model.onnx.plan.json"]
    edit(out / ".bitwright.json", files=names)
    (out / "README.md").write_text("mine")
    put(out / "onnx/model.onnx.plan.json", {"layers": {"up": "float"}})
    put(folder / "deploy_config.json", "private")
    for name in ("vocab.txt", "deploy_config.json"):
        shutil.copyfile(folder / name, out / name)
    wanted = {
        f"{name}.bak": (out / name).read_bytes()
        for name in ("config.json", "README.md", "onnx/model.onnx.plan.json")
    }
    with pytest.warns(BitwrightWarning, match="README.md.bak"):
        write_folder(source, out, Path.touch)
    write_folder(source, out, Path.touch)
    assert {name: raw for name, raw in contents(out).items() if name.endswith(".bak")} == wanted


@pytest.mark.filterwarnings("ignore:.*earlier release")
@pytest.mark.parametrize("version", [1, 2])
def test_the_manifest_of_each_version_opens_and_a_newer_is_refused(version, source, tmp_path):
    out = earlier_result(tmp_path / "out", version)
    write_folder(source, out, Path.touch)
    assert (out / "onnx/model.onnx").exists()
    for stored, message in (({"version": 3}, "newer"), ({"version": 2, "files": []}, "damaged")):
        put(out / ".bitwright.json", stored)
        with pytest.raises(InputError, match=message):
            check_folder(source, out)


@pytest.mark.parametrize(
    "config",
    [
        {"auto_map": {"AutoModelForSequenceClassification": "mine.BertForSequenceClassification"}},
        {"auto_map": {"AutoConfig": "other/repository--mine.BertConfig"}},
        {"text_config": {"auto_map": {"AutoModel": "mine.BertModel"}}},
    ],
)
def test_own_code_is_refused_though_transformers_has_a_class_of_its_name(config, folder):
    edit(folder / "config.json", model_type="bert", architectures=["BertForSequenceClassification"], **config)
    with resolve_model(folder, None, DataOptions()):  # its ONNX file needs no code
        pass
    shutil.rmtree(folder / "onnx")
    with pytest.raises(InputError, match="its own code"), resolve_model(folder, None, DataOptions()):
        pass


def test_bad_data_is_found_before_the_weights_are_touched(folder, tmp_path):
    shutil.rmtree(folder / "onnx")
    (tmp_path / "texts.csv").write_text("text,label\nw1 w2 w3,0\nw4 w5 w6,1\n")
    for data, data_options, message in (
        ("absent.csv", DataOptions(), "no file or folder"),
        ("texts.csv", DataOptions(text_column="review"), "review"),
        ("texts.csv", DataOptions(label_column="stars"), "stars"),
        ("texts.csv", DataOptions(tokenizer=tmp_path / "absent"), "no tokenizer"),
    ):
        with pytest.raises(InputError, match=message), resolve_model(folder, tmp_path / data, data_options):
            pass


def test_a_processor_may_call_its_feature_extractor_an_audio_processor(tmp_path):
    put(tmp_path / "processor_config.json", {"audio_processor": {"sampling_rate": 8000}})
    assert fill_options(DataOptions(), tmp_path).audio_processor == {"sampling_rate": 8000}

"""Models of several graphs, under one budget."""

import json
import pickle
from collections import Counter

import numpy as np
import onnx
import pytest
from data.samples import ids_of, sentences
from graphs import optimized, relative, run
from models import pairs

import bitwright
from bitwright import tuning
from bitwright.backends import REFERENCE
from bitwright.graph import serialized
from bitwright.metrics.language.faults import stops_early
from bitwright.model.writing.generator import Generator
from bitwright.records.generation import NOTHING, Rules

pytestmark = pytest.mark.filterwarnings("ignore::bitwright.BitwrightWarning")
TEXTS = sentences(96)
FILES = "encoder_model.onnx", "decoder_model_merged.onnx"
LAYERS = ["encoder/in", *(f"decoder/{name}" for name in ("q", "key", "cross_key", "out", "head"))]


def driver(home, **config):
    rules = Rules.of({"decoder_start_token_id": pairs.START, "eos_token_id": pairs.END} | config)
    return Generator(*(REFERENCE.open(home / name) for name in FILES), rules)


def request(text):
    ids = np.array([ids_of(text)])
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return pairs.folder(tmp_path_factory.mktemp("pair"))


@pytest.fixture(scope="module")
def result(home):
    return bitwright.quantize(home, TEXTS, 2, effort="quick")


def test_the_cached_steps_write_what_reading_it_all_again_does(home):
    generator = driver(home)
    for inputs in map(request, TEXTS[:4]):
        assert generator.write(generator.encode(inputs), 6)[0].tolist() == pairs.greedy(inputs, 6)


def test_one_search_covers_both_graphs(result):
    report = result.report
    assert report["metric"]["name"] == "generation"
    assert 0 < report["accuracy"]["drop"] <= 2
    assert 0 <= report["accuracy"]["details"]["words_changed"] < 0.5
    assert {row["graph"] for row in report["layers"]} == set(result.graphs) == set(FILES)
    assert report["size"]["bytes"] == sum(model.ByteSize() for model in result.graphs.values())
    assert report["size"]["smaller"] > 3
    assert f"one encoding and {report['speed']['steps']} decoding steps" in str(result)


def test_the_folder_is_a_drop_in(result, home, tmp_path):
    saved = pickle.loads(pickle.dumps(result)).save(tmp_path / "out")
    assert saved == tmp_path / "out/onnx/decoder_model_merged.onnx"
    assert (tmp_path / "out/generation_config.json").read_text() == (
        home / "generation_config.json"
    ).read_text()
    for name in FILES:
        ours, theirs = onnx.load(saved.with_name(name)), onnx.load(home / name)
        onnx.checker.check_model(ours)
        assert [x.name for x in (*ours.graph.input, *ours.graph.output)] == [
            x.name for x in (*theirs.graph.input, *theirs.graph.output)
        ]
        assert saved.with_name(name.replace(".onnx", "_quantized.onnx")).samefile(saved.with_name(name))
    with pytest.raises(bitwright.InputError, match="Name a folder"):
        result.save(tmp_path / "one.onnx")


def test_its_plan_replays_to_the_same_files(result, home):
    again = bitwright.quantize(home, TEXTS, plan=result.plan)
    assert again.graphs == result.graphs


@pytest.mark.parametrize("one_decoder", [True, False], ids=["merged", "apart"])
@pytest.mark.parametrize("recipe", ["4bit-static", "6bit-token", "8bit-nbits", "5bit-float"])
def test_both_branches_get_a_recipe_from_one_copy(tmp_path, monkeypatch, no_benchmark, one_decoder, recipe):
    monkeypatch.setattr(tuning, "LEAST_WEIGHTS_PER_STAGE", 1)
    home = pairs.folder(tmp_path / "float", one_decoder)
    found = bitwright.quantize(home, TEXTS, 1000, plan=bitwright.Plan(dict.fromkeys(LAYERS, recipe)))
    large = Counter(x.raw_data for x in serialized.all_tensors(found.model) if len(x.raw_data) > 1500)
    assert set(large.values()) == {1}
    (switch,) = optimized(found.model).graph.node  # so all that unpacks has folded
    ran = {x.name: Counter(node.op_type for node in x.g.node) for x in switch.attribute}
    integer = [
        ran[key]["MatMulIntegerToFloat"] + ran[key]["MatMulNBits"] for key in ("else_branch", "then_branch")
    ]
    assert integer == ([0, 0] if "float" in recipe else [5, 4])
    generator, inputs = driver(found.save(tmp_path / "out").parent), request(TEXTS[0])
    tokens = np.array([[pairs.START, 9, 20]])
    whole = generator.decoder(generator.first(generator.encode(inputs), tokens))["logits"]
    step = generator.cached_step(inputs | {"decoder_input_ids": tokens[:, :2]}) | {"input_ids": tokens[:, 2:]}
    assert relative(generator.decoder(step)["logits"][:, 0], whole[:, 2]) < 0.02


@pytest.mark.parametrize("cached", [False, True], ids=["first steps", "cached steps"])
def test_a_merged_decoder_alone_is_quantized_with_a_warning(home, no_benchmark, cached):
    rng = np.random.default_rng(0)
    data = {"input_ids": rng.integers(0, pairs.WORDS, (64, 1 if cached else 5))}
    data |= {"encoder_hidden_states": rng.standard_normal((64, 7, 64), np.float32) / 2}
    data |= {"encoder_attention_mask": np.ones((64, 7), np.int64), "use_cache_branch": np.array([cached])}
    data |= {
        f"past_key_values.{x}": rng.standard_normal((64, 1, 7 * cached, 64), np.float32) for x in pairs.CACHES
    }
    with pytest.warns(bitwright.BitwrightWarning, match="name its folder"):
        found = bitwright.quantize(home / FILES[1], data, 5, effort="quick")
    assert found.report["size"]["smaller"] > 4
    assert relative(run(found.model, data), run(home / FILES[1], data)) < 0.3


@pytest.mark.parametrize("case", [str.lower, str.upper])
def test_reference_texts_are_scored(home, tmp_path, no_benchmark, case):
    generator, words = driver(home), (home / "vocab.txt").read_text("utf-8").split("\n")
    with (tmp_path / "pairs.jsonl").open("w") as file:
        for text in TEXTS[:48]:
            tokens = generator.write(generator.encode(request(f"[CLS] {text} [SEP]")), 8)[0, 1:-1]
            print(
                json.dumps({"text": text, "reference": case(" ".join(words[x] for x in tokens if x > 4))}),
                file=file,
            )
    details = bitwright.quantize(
        home, tmp_path / "pairs.jsonl", 100, plan=bitwright.Plan({LAYERS[1]: "8bit-token"})
    ).report["accuracy"]["details"]
    assert (details["float_wer"], details["float_chrf"]) == (0, pytest.approx(100))
    assert details["chrf"] > 80


def test_a_plan_that_breaks_off_fails_whatever_its_drop(home, monkeypatch, no_benchmark):
    write = Generator.__call__

    def broken(self, inputs):
        found = write(self, inputs)
        found["written"][0, 2:] = NOTHING
        return found

    monkeypatch.setattr(Generator, "__call__", broken)
    monkeypatch.setattr(
        "bitwright.metrics.language.faults.stops_early", lambda a, b: stops_early(a._replace(is_cut=False), b)
    )
    with pytest.raises(bitwright.BudgetError, match=r"stops early on \d+ of 24 samples"):
        bitwright.quantize(home, TEXTS, 100, plan=bitwright.Plan({LAYERS[1]: "8bit-token"}))


WHISPER = {
    "decoder_start_token_id": 5,
    "forced_decoder_ids": [[1, None], [2, 9]],
    "lang_to_id": {"<|en|>": 6, "<|de|>": 7},
    "task_to_id": {"translate": 8, "transcribe": 9},
    "no_timestamps_token_id": 10,
}


def test_the_language_is_detected_and_suppressed_tokens_are_not_written(home):
    inputs, free = request(TEXTS[0]), driver(home, **WHISPER)
    usual = free.write(free.encode(inputs), 4)[0].tolist()
    assert usual[1] in (6, 7)
    barred = driver(home, **WHISPER, suppress_tokens=usual[4:])
    assert set(barred.write(barred.encode(inputs), 4)[0, 4:]).isdisjoint(usual[4:])


@pytest.mark.parametrize(
    ("file", "model", "message"),
    [
        ("decoder_model.onnx", None, "lacks its encoder or a decoder"),
        ("encoder_model.onnx", None, "lacks its encoder or a decoder"),
        ("encoder_model.onnx", pairs.encoder(width=48), "different models"),
        ("decoder_with_past_model.onnx", pairs.decoder(True, seed=1), "different models"),
    ],
    ids=["no first step", "no encoder", "another width", "other weights"],
)
def test_graphs_that_make_no_model_are_refused(tmp_path, file, model, message):
    home = pairs.folder(tmp_path, one_decoder=False)
    onnx.save(model, home / file) if model else (home / file).unlink()
    with pytest.raises(bitwright.InputError, match=message):
        bitwright.quantize(home, TEXTS)


def test_an_encoder_without_its_decoder_is_refused(tmp_path):
    (pairs.folder(tmp_path) / FILES[1]).unlink()
    with pytest.raises(bitwright.InputError, match="lacks its encoder or a decoder"):
        bitwright.quantize(tmp_path, TEXTS)


def test_a_job_searches_with_the_configs_beams(tmp_path, no_benchmark):
    home = pairs.folder(tmp_path, num_beams=3, do_sample=True, top_k=5)
    found = bitwright.quantize(home, TEXTS[:32], 100, plan=bitwright.Plan({LAYERS[1]: "8bit-token"}))
    assert "3 beams, up to 8 tokens" in str(found)
    assert "without the generation config's do_sample, top_k." in str(found.report)
    assert found.report["accuracy"]["details"]["words_changed"] < 0.2


def test_stress_samples_get_texts_of_their_own(home, no_benchmark):
    plan = bitwright.Plan({"decoder/cross_key": "8bit-token"})
    own, *stress = bitwright.quantize(home, TEXTS, 100, plan=plan).report["coverage"]["inputs"]
    assert stress[0]["name"] == "long inputs"
    assert stress[0]["lengths"][0] > own["lengths"][1]
    assert 0 < stress[0]["judges"][0]["drop"] < 5


def test_the_folder_keeps_all_the_settings_of_an_older_config(tmp_path, no_benchmark):
    home = pairs.folder(tmp_path / "float")
    settings = json.loads((home / "generation_config.json").read_text())
    settings |= {"num_beams": 2, "length_penalty": 2.0, "early_stopping": True, "temperature": 0.7}
    (home / "generation_config.json").unlink()
    (home / "config.json").write_text(json.dumps({"model_type": "bert", "d_model": 64, **settings}))
    found = bitwright.quantize(home, TEXTS[:16], 100, plan=bitwright.Plan({LAYERS[1]: "8bit-token"}))
    found.save(tmp_path / "out")
    assert json.loads((tmp_path / "out/generation_config.json").read_text()) == settings


@pytest.mark.parametrize(
    ("config", "metrics"),
    [(WHISPER | {"alignment_heads": [[0, 0]]}, ["language", "timestamps", "word_times"]), ({}, ["error"])],
    ids=["Whisper's", "another's"],
)
def test_all_that_callers_read_is_checked(tmp_path, no_benchmark, config, metrics):
    home = pairs.folder(tmp_path, one_decoder=False, attentions=True, **config)
    plan = bitwright.Plan({"decoder/cross_key": "8bit-token"})
    criteria = bitwright.quantize(home, TEXTS, 100, plan=plan).report["accuracy"]["judges"]
    assert [criterion["metric"] for criterion in criteria] == ["generation", *metrics]
    assert all(criterion["upper_bound"] > 0 for criterion in criteria)


def test_standard_operators_are_fused_within_each_branch(home):
    """Outside the If, a DequantizeLinear would widen its weights again for every token."""
    plan = bitwright.Plan(dict.fromkeys(LAYERS, "4bit-static"))
    decoder = bitwright.quantize(home, TEXTS, 1000, effort="quick", target="onnx", plan=plan).model
    onnx.checker.check_model(decoder)
    (switch,) = optimized(decoder).graph.node
    for branch in switch.attribute:
        ran = Counter(node.op_type for node in branch.g.node)
        assert ran["DequantizeLinear"] == 0
        assert ran["MatMulIntegerToFloat"] >= 4

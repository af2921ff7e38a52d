"""A transducer in sherpa-onnx's layout, checked against a naive greedy search."""

import pickle
import shutil

import numpy as np
import onnx
import pytest
from models import transducers
from models.transducers import GRAPHS, error_rate, graph_files, padded, transcribe, utterances

import bitwright
from bitwright import BudgetError, InputError, Plan
from bitwright.backends.onnx_runtime.session import OrtSession
from bitwright.metrics.language.transducer import TransducerMetric, estimated_path
from bitwright.model.drivers.base import Driver
from bitwright.model.drivers.catalog import DRIVERS
from bitwright.model.drivers.transducer import Transducer

pytestmark = pytest.mark.filterwarnings("ignore::bitwright.BitwrightWarning")

BUDGET = 3
LAYERS = ("encoder/front", "encoder/project", "decoder/table", "decoder/mix", "joiner/head")
TWO_BITS = Plan(dict.fromkeys(LAYERS, "2bit-float"))
FEW = padded(utterances(8, 4)[0])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return transducers.export(transducers.train(*utterances(400, 0)), tmp_path_factory.mktemp("float"))


@pytest.fixture(scope="module")
def features():
    return utterances(240, 1)[0]


@pytest.fixture(scope="module")
def result(model, features):
    return bitwright.quantize(model, padded(features), BUDGET)


@pytest.fixture(scope="module")
def saved(result, tmp_path_factory):
    return result.save(tmp_path_factory.mktemp("result") / "out").parent


def graph_bytes(folder):
    return [path.read_bytes() for path in graph_files(folder)]


def test_the_budget_holds_on_new_utterances(model, saved):
    features, alignments = utterances(400, 2)
    expected = transcribe(model, features)
    spoken = [list(dict.fromkeys(frames[frames > transducers.UNKNOWN])) for frames in alignments]
    assert error_rate(spoken, expected) < 15
    assert 0 < error_rate(expected, transcribe(saved, features)) <= BUDGET


def test_the_summary_names_the_token_error_rate(result):
    assert result.report["metric"]["name"] == "transducer"
    assert result.report["accuracy"]["upper_bound"] <= BUDGET
    assert "token error rate against the float model" in str(result)
    own, long = result.report["coverage"]["inputs"]
    assert own["lengths"][0] < own["lengths"][1] < long["lengths"][0]


def test_each_graph_shrinks_and_keeps_what_sherpa_onnx_reads(model, saved):
    assert sorted(path.stem for path in saved.rglob("*.onnx")) == sorted(GRAPHS)
    assert (saved / "tokens.txt").read_bytes() == (model / "tokens.txt").read_bytes()
    for stem, before, after in zip(GRAPHS, graph_files(model), graph_files(saved), strict=True):
        assert after.stat().st_size < before.stat().st_size / 2
        original, quantized = onnx.load(before), onnx.load(after)
        metadata = {entry.key: entry.value for entry in quantized.metadata_props}
        assert metadata.items() >= transducers.METADATA[stem].items()
        for side in ("input", "output"):
            assert list(getattr(quantized.graph, side)) == list(getattr(original.graph, side))


def test_a_plan_replays(model, features, saved, tmp_path, no_benchmark):
    again = bitwright.quantize(model, padded(features), BUDGET, plan=saved / "joiner.onnx.plan.json")
    assert graph_bytes(again.save(tmp_path / "out").parent) == graph_bytes(saved)


def test_no_padding_reaches_a_graph(model, features, monkeypatch, no_benchmark):
    least = []
    call = OrtSession.__call__

    def watched(session, tensors):
        least.extend(tensors[name].min() for name in session.inputs)
        return call(session, tensors)

    monkeypatch.setattr(OrtSession, "__call__", watched)
    bitwright.quantize(model, padded(features[:40], -1e4), 1000, effort="quick")
    assert min(least) > -1e3
    with pytest.raises(InputError, match="one utterance at a time"):
        bitwright.quantize(model, padded(features[:40], -1e4), samples_per_run=8)


def test_a_pickle_saves_the_same_folder(result, saved, tmp_path):
    folder = pickle.loads(pickle.dumps(result)).save(tmp_path / "out").parent
    assert graph_bytes(folder) == graph_bytes(saved)
    assert (folder / "tokens.txt").exists()
    with pytest.raises(InputError, match="Name a folder"):
        result.save(tmp_path / "out.onnx")


def test_the_drop_is_that_of_the_models_own_search_and_a_trial_comes_near_it(
    model, features, tmp_path, monkeypatch, no_benchmark
):
    scored, estimated = {}, {}
    observe = TransducerMetric.observe

    def watched(metric, batch, digest, outputs):
        scored[batch.ids[0]] = batch.inputs["x"][0]
        (estimated[batch.ids[0]],) = observe(metric, batch, digest, {"logits": outputs["logits"]})
        return observe(metric, batch, digest, outputs)

    monkeypatch.setattr(TransducerMetric, "observe", watched)
    unpadded = [{"x": sound[None], "x_lens": np.array([len(sound)])} for sound in features[:160]]
    result = bitwright.quantize(model, unpadded, 1000, plan=TWO_BITS, stress=False)
    folder = result.save(tmp_path / "out").parent
    expected = error_rate(transcribe(model, scored.values()), transcribe(folder, scored.values()))
    assert expected > BUDGET
    assert result.report["accuracy"]["drop"] == pytest.approx(expected)
    edits, tokens = sum(estimated.values())
    assert 100 * edits / tokens == pytest.approx(expected, rel=0.2)


def test_a_damaged_plan_is_refused(model, features, no_benchmark):
    data = padded(features[:60])
    with pytest.raises(BudgetError, match="transducer metric"):
        bitwright.quantize(model, data, BUDGET, plan=TWO_BITS)
    with pytest.raises(InputError, match="joiner/tail"):
        bitwright.quantize(model, data, BUDGET, plan=Plan({"joiner/tail": "8bit-float"}))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [0, 5, 0, 0, 7, 0]),
        ({(0, 1): 0, (1, 2): 5}, [0, 0, 5, 0, 7, 0]),  # late
        ({(0, 3): 7}, [0, 5, 0, 7, 0, 0]),  # early
        ({(0, 1): 6}, [0, 6, 0, 0, 7, 0]),  # replaced
        ({(0, 1): 0, (1, 4): 7}, [0, 0, 0, 0, 7, 0]),  # left out
        ({(0, 1): 0, (0, 4): 0}, [0] * 6),
        ({(0, 5): 7}, [0, 5, 0, 0, 7, 7]),  # added
    ],
)
def test_a_trial_tells_a_moved_token_from_a_wrong_one(changes, expected):
    float_path = np.array([0, 5, 0, 0, 7, 0])
    choices = np.stack([float_path, 0 * float_path, 0 * float_path])
    for place, symbol in changes.items():
        choices[place] = symbol
    assert estimated_path(float_path, choices).tolist() == expected


def named(pattern, stems=GRAPHS):
    return [pattern.format(stem) for stem in stems]


def test_the_float_graphs_are_found_among_their_copies():
    wanted = [*named("exp/{}-epoch-30-avg-4.onnx"), "exp/tokens.txt", "exp/bpe.model"]
    others = [*named("exp/{}-epoch-30-avg-4.int8.onnx"), "exp/joiner_encoder_proj.onnx", "test_wavs/0.wav"]
    assert Transducer.find(sorted(wanted + others)) == wanted
    assert Transducer.find(["tiny-encoder.onnx", "tiny-decoder.onnx", "tiny-tokens.txt"]) == []


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            [*named("{}-1.onnx"), *named("{}-2.onnx"), "tokens.txt"],
            "several transducers.*folder of their own",
        ),
        ([*named("{}.onnx", GRAPHS[:2]), "tokens.txt"], "no float joiner beside .*'encoder.onnx'"),
        (["encoder.int8.onnx", "decoder.onnx", "joiner.int8.onnx"], "no float encoder or joiner"),
        (named("{}.onnx"), "no tokens.txt"),
    ],
)
def test_a_folder_without_one_whole_transducer_is_refused(files, message, tmp_path):
    for name in files:
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=message):
        bitwright.quantize(tmp_path, FEW)


def add_state(model):
    model.graph.input.append(onnx.helper.make_tensor_value_info("state", onnx.TensorProto.FLOAT, ["N", 4]))


def fix_batch(model):
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1


def stating(**metadata):
    return lambda model: onnx.helper.set_model_props(model, metadata)


@pytest.mark.parametrize(
    ("stem", "change", "message"),
    [
        ("encoder", add_state, "streaming.*export-onnx.py"),
        ("decoder", add_state, "NeMo"),
        ("joiner", add_state, "not how sherpa-onnx runs it"),
        ("joiner", fix_batch, "fix the size of a batch"),
        ("decoder", stating(vocab_size="48"), "does not state its context_size"),
        ("decoder", stating(vocab_size="500", context_size="2"), "vocab_size, which is 500 and 48"),
    ],
)
def test_other_kinds_of_transducer_are_refused(stem, change, message, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "changed")
    path = graph_files(folder)[GRAPHS.index(stem)]
    graph = onnx.load(path)
    change(graph)
    onnx.save(graph, path)
    with pytest.raises(InputError, match=message):
        bitwright.quantize(folder, FEW)


@pytest.mark.parametrize("length", [0, 1000])
def test_a_length_that_the_features_do_not_have_is_refused(length, model):
    with pytest.raises(InputError, match=rf"'x_lens' is \[{length}\] for sample"):
        bitwright.quantize(model, FEW | {"x_lens": np.full(8, length)})


@pytest.mark.parametrize("driver", DRIVERS)
def test_every_driver_keeps_its_graphs_apart_and_leaves_other_folders_alone(driver):
    assert len({role.stem for role in driver.roles}) == len(driver.roles)
    assert len({role.prefix for role in driver.roles}) == len(driver.roles)
    assert len(driver.roles) == 1 or not driver.roles[0].repeats
    assert driver.find(["config.json", "net.onnx", "tokens.txt"]) == []
    methods = ("decide", "with_decisions")
    own = {name for name in methods if getattr(driver, name) is not getattr(Driver, name)}
    assert ("decide" in own) == driver.adds_inputs
    assert ("with_decisions" in own) == driver.adds_inputs


def sounds(count, seed):
    """A tone for each token, at 16 kHz."""
    rng = np.random.default_rng(seed)
    alignments = [transducers.alignment(rng) for _ in range(count)]
    waves = []
    for frames in alignments:
        tokens = np.repeat(frames, 160)
        tone = (tokens > 0) * np.sin(np.cumsum(2 * np.pi * 400 * 1.06**tokens / 16000))
        waves.append((0.1 * tone + 0.05 * rng.standard_normal(len(tone))).astype(np.float32))
    return waves, alignments


def test_sherpa_onnx_loads_the_result_and_gives_the_same_tokens(tmp_path, no_benchmark):
    sherpa = pytest.importorskip("sherpa_onnx")
    kaldi = pytest.importorskip("kaldi_native_fbank")

    def filter_banks(wave):
        options = kaldi.FbankOptions()
        options.frame_opts.dither, options.frame_opts.snip_edges = 0, False
        options.mel_opts.num_bins, options.mel_opts.high_freq = transducers.BANDS, -400
        bank = kaldi.OnlineFbank(options)
        bank.accept_waveform(16000, wave.tolist())
        bank.input_finished()
        return np.stack([bank.get_frame(frame) for frame in range(bank.num_frames_ready)])

    waves, alignments = sounds(400, 0)
    features = list(map(filter_banks, waves))
    model = transducers.export(transducers.train(features, alignments), tmp_path / "float")
    result = bitwright.quantize(model, padded(features), 5).save(tmp_path / "out").parent

    waves, _ = sounds(100, 1)
    for folder in (model, result):
        paths = [*graph_files(folder), folder / "tokens.txt"]
        recognizer = sherpa.OfflineRecognizer.from_transducer(*map(str, paths))
        streams = [recognizer.create_stream() for _ in waves]
        for stream, wave in zip(streams, waves, strict=True):
            stream.accept_waveform(16000, wave)
        recognizer.decode_streams(streams)
        found = [list(map(transducers.SYMBOLS.index, stream.result.tokens)) for stream in streams]
        assert found == transcribe(folder, map(filter_banks, waves))
        assert sum(map(len, found)) > 500

"""Exports of encoder-decoder models, their driver and their features, against transformers."""

import json

import numpy as np
import pytest
from models.tiny import write_folder

from bitwright.backends import REFERENCE
from bitwright.data.audio.features import extractor
from bitwright.metrics.language.texts import chrf, word_error_rate
from bitwright.model.writing.generator import Generator
from bitwright.records import DataOptions
from bitwright.records.generation import NOTHING, Rules
from bitwright.sources.resolve import resolve_model
from bitwright.support.scratch import open_scratch

heavy = pytest.mark.heavy
IDS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
LAYERS = {"d_model": 16, "init_std": 0.5} | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
}
TOKENS = np.random.default_rng(0).integers(3, 64, (3, 6))
TEXT = {"input_ids": TOKENS, "attention_mask": (np.arange(6) < np.array([[6], [4], [5]])).astype(np.int64)}


def t5(library, home):
    config = library.T5Config(
        d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, initializer_factor=3.0, **IDS
    )
    return library.T5ForConditionalGeneration(config), TEXT, {"repetition_penalty": 1.5}


def bart(library, home):
    model = library.BartForConditionalGeneration(
        library.BartConfig(**LAYERS, **IDS, forced_eos_token_id=None)
    )
    return model, TEXT, {"num_beams": 3, "forced_bos_token_id": 5, "no_repeat_ngram_size": 2, "min_length": 6}


def whisper(library, home):
    library.WhisperFeatureExtractor(chunk_length=1).save_pretrained(home)
    config = library.WhisperConfig(**LAYERS, **IDS, max_source_positions=50, begin_suppress_tokens=None)
    inputs = {"input_features": np.random.default_rng(0).standard_normal((3, 80, 100), np.float32)}
    rules = {"lang_to_id": {"<|en|>": 6, "<|de|>": 7}, "task_to_id": {"transcribe": 9}, "task": "transcribe"}
    rules |= {"is_multilingual": True, "no_timestamps_token_id": 63, "suppress_tokens": list(range(10, 30))}
    rules |= {"num_beams": 2}
    return library.WhisperForConditionalGeneration(config), inputs, rules


def trocr(library, home):
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    encoder = library.ViTConfig(**sizes, image_size=32, patch_size=8, initializer_range=0.5)
    decoder = library.TrOCRConfig(**LAYERS, **IDS, cross_attention_hidden_size=24)
    config = library.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    inputs = {"pixel_values": np.random.default_rng(0).standard_normal((3, 3, 32, 32), np.float32)}
    return library.VisionEncoderDecoderModel(config), inputs, {}


@pytest.mark.parametrize("make", [whisper, *(pytest.param(x, marks=heavy) for x in (t5, bart, trocr))])
def test_an_export_writes_what_transformers_does(transformers, torch, tmp_path, make):
    model, inputs, rules = make(transformers, tmp_path)
    ids = {key: value for key, value in IDS.items() if key != "vocab_size"}
    model.generation_config = transformers.GenerationConfig(**ids, **rules, max_new_tokens=10)
    model.eval().save_pretrained(tmp_path)
    tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
    wanted = model.generate(**tensors, return_dict_in_generate=True)["sequences"].numpy()
    with resolve_model(tmp_path, None, DataOptions()) as source, open_scratch() as scratch:
        graphs = source.driver.load_graphs(source.graphs, scratch)
        generator = Generator(
            *(REFERENCE.load(x.proto, scratch) for x in graphs),
            Rules.of(source.data_options.generation_config),
        )
        found = generator.write(generator.encode(inputs), generator.rules.most)[:, : wanted.shape[1]]
    assert len(np.unique(found)) > 4
    np.testing.assert_array_equal(np.where(found == NOTHING, 0, found), wanted)


@heavy
@pytest.mark.parametrize("make", [t5, bart])
def test_a_classifier_of_an_encoder_and_a_decoder_is_one_graph(transformers, torch, tmp_path, make):
    config = make(transformers, tmp_path)[0].config
    (model := transformers.AutoModelForSequenceClassification.from_config(config).eval()).save_pretrained(
        tmp_path
    )
    ids = np.array([[1, 9, 2, 2, 7, 8, 2], [1, 5, 2, 2, 6, 2, 0], [1, 2, 2, 4, 2, 0, 0]])
    inputs = {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64)}
    wanted = model(**{name: torch.from_numpy(x) for name, x in inputs.items()}).logits.detach()
    with resolve_model(tmp_path, None, DataOptions()) as source:
        np.testing.assert_allclose(
            REFERENCE.open(source.graphs[0])(inputs)["logits"], wanted, rtol=1e-3, atol=1e-4
        )


@heavy
def test_the_folder_spells_out_the_counts_that_a_config_leaves_to_its_class(transformers, tmp_path):
    t5(transformers, tmp_path)[0].save_pretrained(home := tmp_path / "float")
    given = json.loads((home / "config.json").read_text())
    del given["num_decoder_layers"]
    (home / "config.json").write_text(json.dumps(given))
    with resolve_model(home, None, DataOptions()) as source:
        write_folder(source, tmp_path / "out", lambda path: path.touch())
    assert json.loads((tmp_path / "out/config.json").read_text()) == given | {"num_decoder_layers": 1}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("WhisperFeatureExtractor", {}),
        ("WhisperFeatureExtractor", {"feature_size": 128, "chunk_length": 1}),
        ("WhisperFeatureExtractor", {"padding_value": 0.1, "chunk_length": 2}),
        ("Wav2Vec2FeatureExtractor", {}),
        ("Wav2Vec2FeatureExtractor", {"do_normalize": False}),
        ("ASTFeatureExtractor", {}),
    ],
)
def test_features_are_those_of_transformers(transformers, kind, options):
    own, rng = getattr(transformers, kind)(**options), np.random.default_rng(0)
    sound = (np.sin(np.arange(24000) ** 1.3 / 90) / 3 + rng.normal(0.02, 0.003, 24000)).astype(np.float32)
    wanted = own(sound, sampling_rate=16000)[own.model_input_names[0]][0]
    np.testing.assert_allclose(
        extractor(DataOptions(audio_processor=own.to_dict()))(sound), wanted, atol=2e-4
    )


def test_the_text_scores_are_those_of_jiwer_and_sacrebleu():
    wanted = ["Ein Mann spielt Gitarre.", "Ja.", "Zwei Hunde laufen über ein Feld."]
    found = ["Ein Mann spielt eine Gitarre.", "Nein, danke.", "Hunde rennen über Feld."]
    assert word_error_rate(wanted, found) == pytest.approx(pytest.importorskip("jiwer").wer(wanted, found))
    assert chrf(wanted, found) == pytest.approx(
        pytest.importorskip("sacrebleu").corpus_chrf(found, [wanted]).score
    )

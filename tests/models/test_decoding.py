"""The driver against transformers' own `generate`. Both run the same PyTorch model, so none is exported."""

import numpy as np
import pytest

from bitwright import InputError
from bitwright.data.text.translation import rules_of
from bitwright.metrics.language.word_times import token_frames
from bitwright.model.writing.generator import Generator
from bitwright.records import DataOptions
from bitwright.records.generation import NOTHING, STATES, Rules
from bitwright.records.generation_settings import SETTINGS
from bitwright.records.languages import language_code
from bitwright.sources.export.encoder_decoder import decoder_step

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
SIZES = {"d_model": 16, "init_std": 0.4} | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
}
RNG = np.random.default_rng(0)
TEXT = {"input_ids": RNG.integers(3, 16, (6, 7)), "attention_mask": np.ones((6, 7), np.int64)}
SOUND = {"input_features": 3 * RNG.standard_normal((4, 8, 100), np.float32)}
WHISPER = {
    "lang_to_id": {"<|en|>": 20, "<|hi|>": 21, "<|de|>": 22},
    "task_to_id": {"translate": 23, "transcribe": 24},
    "is_multilingual": True,
    "no_timestamps_token_id": 26,
    "max_initial_timestamp_index": 3,
    "suppress_tokens": list(range(19, 26)),
    "begin_suppress_tokens": [3, 18],
    "pad_token_id": 18,
    "eos_token_id": 18,
    "decoder_start_token_id": 19,
}


@pytest.fixture(autouse=True)
def one_thread(torch):
    """On models so small, more would only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def driver(torch, model, inputs):
    def tensors(arrays):
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    @torch.no_grad()
    def encoder(feeds):
        return {STATES: model.get_encoder()(**tensors(feeds))[0].numpy()}

    @torch.no_grad()
    def decoder(feeds):
        return {name: tensor.numpy().copy() for name, tensor in decoder_step(model, tensors(feeds)).items()}

    encoder.inputs = list(inputs)
    encoder.outputs = [STATES]
    decoder.inputs = {}
    rules = Rules.of(model.generation_config.to_diff_dict(), None, model.config.to_dict())
    return Generator(encoder, decoder, rules)


def assert_writes_the_same(torch, model, inputs, timed=False, **arguments):
    generator = driver(torch, model, inputs)
    count = len(next(iter(inputs.values())))
    found = generator.write_texts(generator.encode(inputs), np.full(count, timed))
    tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
    wanted = model.generate(**tensors, **arguments, return_dict_in_generate=True)["sequences"]
    assert len(np.unique(found)) > 4
    for ours, theirs in zip(found, wanted.tolist(), strict=True):
        text = ours[ours != NOTHING].tolist()
        assert text == theirs[: len(text)]
        assert set(theirs[len(text) :]) <= {model.generation_config.pad_token_id, *generator.rules.ends}


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"forced_bos_token_id": 5, "forced_eos_token_id": 2, "min_new_tokens": 5, "length_penalty": 2.0},
        {"no_repeat_ngram_size": 2, "min_length": 6, "early_stopping": True, "eos_token_id": [2, 7]},
        {"repetition_penalty": 1.5, "encoder_repetition_penalty": 1.4, "early_stopping": "never"},
        {"encoder_no_repeat_ngram_size": 1, "renormalize_logits": True, "length_penalty": 0.5},
        {"bad_words_ids": [[2], [4], [9, 9], [1, 8]], "sequence_bias": [[[6], 1.5], [[6, 10], 4.0]]},
        {
            "exponential_decay_length_penalty": [2, 1.6],
            "forced_bos_token_id": 5,
            "begin_suppress_tokens": [9],
        },
    ],
    ids=lambda settings: next(iter(settings), "plain"),
)
def test_each_setting_is_followed(torch, transformers, settings, beams):
    model = transformers.BartForConditionalGeneration(transformers.BartConfig(vocab_size=16, **SIZES)).eval()
    model.final_logits_bias[0, 2] = 1.5  # so that some texts end
    model.generation_config = transformers.GenerationConfig(
        **IDS | settings, num_beams=beams, max_new_tokens=10
    )
    assert_writes_the_same(torch, model, TEXT)


@pytest.fixture
def whisper(transformers):
    sizes = {"vocab_size": 40, "num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 32}
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes, **SIZES, **IDS))
    model.generation_config = transformers.GenerationConfig(**WHISPER, max_length=12)
    return model.eval()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"language": "hindi"},
        {"task": "translate", "num_beams": 2},
        {"forced_decoder_ids": [[1, None], [2, 23]]},
        {"forced_decoder_ids": [[1, 22], [2, 23], [3, 26]], "language": "<|en|>"},
        {"return_timestamps": True, "task": "transcribe"},
        {"return_timestamps": True, "language": "de", "num_beams": 2},
    ],
    ids=str,
)
def test_whispers_prompt_and_timestamps(torch, whisper, settings):
    vars(whisper.generation_config).update(settings)
    assert_writes_the_same(torch, whisper, SOUND, force_unique_generate_call=True)


def test_whisper_takes_its_forced_tokens_from_either_config(torch, whisper):
    whisper.config.forced_decoder_ids = [[1, 21], [2, 23], [3, 26]]
    assert_writes_the_same(torch, whisper, SOUND, force_unique_generate_call=True)


def test_a_caller_may_ask_for_timestamps(torch, whisper):
    asked = {"return_timestamps": True, "max_length": 13, "force_unique_generate_call": True}
    assert_writes_the_same(torch, whisper, SOUND, timed=True, **asked)


def test_tokens_are_timed_as_transformers_does(torch, whisper):
    attention = torch.rand(3, 2, 9, 50).mul(6).softmax(-1)
    outputs = type("Outputs", (dict,), {"cross_attentions": [[attention]], "sequences": torch.zeros(3, 10)})
    wanted = whisper._extract_token_timestamps(outputs(), [[0, 0], [0, 1]], num_input_ids=0)[:, :-1]
    found = [token_frames(heads.numpy(), whisper.config.median_filter_width) for heads in attention]
    np.testing.assert_allclose(0.02 * np.array(found), wanted, atol=1e-6)


def test_the_names_of_languages_are_whispers(transformers):
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    assert {name: language_code(name) for name in TO_LANGUAGE_CODE} == TO_LANGUAGE_CODE


def test_an_older_configs_settings_are_all_known(transformers):
    """The folder's generation_config.json is made of these, where the model has none."""
    usual = getattr(transformers.GenerationConfig, "_get_default_generation_params", dict)()
    assert set(usual) <= set(SETTINGS)


@pytest.mark.parametrize(("kind", "language"), [("NllbTokenizer", "deu_Latn"), ("MBart50Tokenizer", "de_DE")])
def test_a_target_language_is_the_tokenizers_own(transformers, kind, language):
    if transformers.__version__.startswith("4."):
        pytest.skip("a tokenizer needs its vocabulary before transformers 5")
    tokenizer = getattr(transformers, kind)()
    config = {"decoder_start_token_id": 2, "eos_token_id": 2}
    with pytest.raises(InputError, match="Give --language"):
        rules_of(DataOptions(tokenizer=tokenizer, generation_config=config))
    rules = rules_of(DataOptions(tokenizer=tokenizer, generation_config=config, language=language))
    assert rules.prompt == (2, tokenizer.convert_tokens_to_ids(language))

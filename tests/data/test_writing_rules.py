"""From a model's configs and the user's language to the rules by which it writes."""

import numpy as np
import pytest
import tokenizers

from bitwright import InputError
from bitwright.data.text.tokenizer import Tokenizer
from bitwright.data.text.translation import require_source_tags, rules_of
from bitwright.records import DataOptions
from bitwright.records.generation import NOTHING, Rules

WHISPER = {
    "decoder_start_token_id": 5,
    "forced_decoder_ids": [[1, None], [2, 9]],
    "lang_to_id": {"<|en|>": 6, "<|hi|>": 7},
    "task_to_id": {"translate": 8, "transcribe": 9},
    "no_timestamps_token_id": 10,
}
PLAIN = {"decoder_start_token_id": 2, "eos_token_id": 2}


def test_the_prompt_follows_the_config():
    assert Rules.of(WHISPER).prompt == (5, NOTHING, 9, 10)
    assert Rules.of(WHISPER | {"task": "translate"}, "HI").prompt == (5, 7, 8, 10)
    assert Rules.of(WHISPER | {"language": "hindi"}).prompt == (5, 7, 9, 10)
    assert Rules.of(WHISPER | {"language": "hindi"}, "auto").prompt == (5, NOTHING, 9, 10)
    older = {"forced_decoder_ids": [[1, 7], [2, 8], [3, 10]]}
    assert Rules.of(WHISPER | {"forced_decoder_ids": None}, None, older).prompt == (5, 7, 8, 10)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"language": "xx"}, "Use one of: en, hi"),
        ({"suppress_tokens": "all"}, "not as expected"),
        ({"repetition_penalty": 0}, "not as expected"),
        ({"forced_decoder_ids": [[2, 9]]}, "without a gap"),
        ({"num_beam_groups": 2}, "sets num_beam_groups to 2"),
        ({"token_healing": True}, "sets token_healing"),
    ],
)
def test_what_cannot_be_followed_is_refused(config, message):
    with pytest.raises(InputError, match=message):
        Rules.of(WHISPER | config)


def test_no_setting_is_skipped_in_silence():
    idle = {"num_beam_groups": 1, "top_k": 50, "do_sample": False, "_from_model_config": True, "num_beams": 4}
    assert Rules.of(PLAIN | idle).ignored == ()
    others = {"condition_on_prev_tokens": True, "logprob_threshold": 0, "max_time": 1}
    assert Rules.of(PLAIN | others).ignored == tuple(others)


def test_a_text_ends_within_the_decoders_positions():
    assert Rules.of(PLAIN).most == 256
    assert Rules.of(PLAIN, None, {"decoder": {"max_position_embeddings": 40}}).most == 39


def tokenizer_with(folder, *words):
    vocabulary = {word: number for number, word in enumerate(("<s>", "<unk>", "</s>", "fr", "cat", *words))}
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    made.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize(
    ("codes", "language"),
    [(("fra_Latn", "eng_Latn"), "fra_Latn"), (("__fr__", "__en__"), "fr"), (("fr_XX", "en_XX"), "fr_XX")],
    ids=["NLLB", "M2M100", "mBART"],
)
def test_a_translator_of_many_languages_is_told_one(tmp_path, codes, language):
    home = tokenizer_with(tmp_path, *codes)

    def prompt(language=None, **config):
        return rules_of(
            DataOptions(tokenizer=home, generation_config=PLAIN | config, language=language)
        ).prompt

    with pytest.raises(InputError, match=f"Give --language, with a code such as {language}"):
        prompt()
    with pytest.raises(InputError, match="no language 'cat'"):
        prompt("cat")
    assert prompt(language) == prompt(language, forced_bos_token_id=6) == prompt("5") == (2, 5)
    assert prompt(forced_bos_token_id=6) == (2, 6)
    assert prompt("auto") == (2,)
    assert prompt(decoder_start_token_id=6) == (6,)
    assert prompt(language, decoder_start_token_id=6) == (5,)


def test_a_translator_without_a_tokenizer_is_known_by_its_type():
    with pytest.raises(InputError, match="the id of the language's token"):
        rules_of(DataOptions(generation_config=PLAIN, model_config={"model_type": "m2m_100"}))


def test_a_translator_that_reads_its_language_from_the_text_is_given_one(tmp_path):
    tokenizer = Tokenizer(tokenizer_with(tmp_path, ">>fra<<", ">>spa<<"))
    require_source_tags(tokenizer, np.array([[5, 4], [6, 4]]))
    with pytest.raises(InputError, match="--prompt '>>fra<< '"):
        require_source_tags(tokenizer, np.array([[4, 4], [3, 4]]))

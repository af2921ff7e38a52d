"""A model's rules for generating text, with the language that a multilingual translator must be told."""

import re
from collections.abc import Sequence

import numpy as np

from bitwright.data.text.tokenizer import Tokenizer
from bitwright.records import Array, DataOptions
from bitwright.records.data_options import Config
from bitwright.records.generation import Rules
from bitwright.records.languages import DETECT, language_code
from bitwright.support.errors import InputError

# How each family spells some languages. A tokenizer that has two of a row is taken to be of that family.
_TARGET_CODES = (
    ("fra_Latn", "deu_Latn", "eng_Latn"),  # NLLB
    ("__fr__", "__de__", "__en__"),  # M2M100
    ("fr_XX", "de_DE", "en_XX"),  # mBART
)
_SOURCE_TAGS = (
    (">>fr<<", ">>es<<", ">>de<<", ">>nl<<", ">>sv<<", ">>da<<"),  # Marian
    (">>fra<<", ">>spa<<", ">>deu<<", ">>nld<<", ">>swe<<", ">>dan<<", ">>rus<<", ">>ukr<<", ">>hin<<"),
    (">>cmn_Hans<<", ">>cmn_Hant<<", ">>ara<<", ">>arz<<", ">>por<<", ">>pob<<", ">>ben<<"),
    ("<2fr>", "<2de>"),  # MADLAD
)
_TAG = re.compile(r">>\w+<<|<2\w+>")
_TRANSLATORS = ("m2m_100", "nllb-moe")
_RARE_LETTER = "\N{EGYPTIAN HIEROGLYPH A001}"  # which shows how a tokenizer spells what it does not know
_OR_AUTO = f"If the model needs none, say --language {DETECT}."


def _token(tokenizer: Tokenizer, word: str) -> int | None:
    """The word's token, if the vocabulary has it whole."""
    ids, _ = tokenizer.encode(word, special=False)
    unknown, _ = tokenizer.encode(_RARE_LETTER, special=False)
    if len(ids) == len(unknown) == 2 and ids[0] == unknown[0]:  # SentencePiece puts a space first
        ids = ids[1:]
    if len(ids) == 1 and ids[0] not in unknown:
        return ids[0]
    return None


def _known_codes(tokenizer: Tokenizer, families: Sequence[Sequence[str]]) -> list[str]:
    """The codes in the vocabulary, from the first family of which it has two; or none."""
    for codes in families:
        known = [code for code in codes if _token(tokenizer, code) is not None]
        if len(known) > 1:
            return known
    return []


def _target_token(language: str, tokenizer: Tokenizer | None, example: str) -> int:
    if language.isdecimal():
        return int(language)
    for spelling in (language, f"__{language_code(language)}__"):
        if tokenizer is None or "_" not in spelling:  # a bare `fr` is a token too, but a piece of a word
            continue
        token = _token(tokenizer, spelling)
        if token is not None:
            return token
    raise InputError(f"The model's tokenizer has no language {language!r}. Give {example}.")


def _language_setting(config: Config) -> str:
    """The setting that holds the language. The first mBART starts with its token; others force it next."""
    if config.get("forced_bos_token_id") is not None:
        return "forced_bos_token_id"
    start = config.get("decoder_start_token_id")
    end_tokens = np.ravel(config.get("eos_token_id", ())).tolist()
    if start in (None, config.get("bos_token_id"), *end_tokens):
        return "forced_bos_token_id"
    return "decoder_start_token_id"


def rules_of(data_options: DataOptions) -> Rules:
    """Read the rules for generating text from the model's configs, for the user's language.

    Raises:
        InputError: If the model translates into many languages, and nothing says which.
    """
    config = dict(data_options.generation_config or {})
    model_config = data_options.model_config or {}
    if data_options.audio_processor or config.get("lang_to_id"):
        return Rules.of(config, data_options.language, model_config)
    tokenizer = None if data_options.tokenizer is None else Tokenizer(data_options.tokenizer)
    codes = _known_codes(tokenizer, _TARGET_CODES) if tokenizer else []
    if not codes and model_config.get("model_type") not in _TRANSLATORS:
        return Rules.of(config, data_options.language, model_config)

    example = "the id of the language's token"
    if codes:
        example = f"a code such as {codes[0].strip('_')}"
    setting = _language_setting(config)
    config_names_language = config.get(setting) is not None or config.get("forced_decoder_ids")
    if data_options.language and data_options.language != DETECT:
        config[setting] = _target_token(data_options.language, tokenizer, example)
        config.pop("forced_decoder_ids", None)
    elif not data_options.language and not config_names_language:
        raise InputError(
            "The model translates into many languages, and nothing says which to check it on. "
            f"Give --language, with {example}. {_OR_AUTO}"
        )
    return Rules.of(config, None, model_config)


def require_source_tags(tokenizer: Tokenizer, texts: Array) -> None:
    """Check that a translator which reads its target language from the start of each text is given one.

    Args:
        tokenizer: The model's, whose vocabulary shows whether it is such a translator.
        texts: [samples, tokens]: the ids of some of the user's texts.

    Raises:
        InputError: If none of the texts begins with a language's tag.
    """
    tags = _known_codes(tokenizer, _SOURCE_TAGS)
    if not tags:
        return
    # A special token, or a space before a tag, decodes to nothing.
    first_words = [tokenizer.decode([int(token)]).strip() for token in texts[:, 0]]
    if all(word and not _TAG.fullmatch(word) for word in first_words):
        raise InputError(
            "The model reads the language to translate into from the start of each text, and the texts name "
            f"none. Give one, as in --prompt '{tags[0]} '. {_OR_AUTO}"
        )

"""The tokens that a decoder is given before it writes, as transformers' `generate` chooses them."""

from collections.abc import Mapping
from typing import Any

from bitwright.records.languages import DETECT, language_code
from bitwright.support.errors import InputError

NOTHING = -1
"""In place of a token: after a text's end, or for a language that is still to be detected."""
Config = Mapping[str, Any]
"""The content of a model's JSON config. Nothing has checked the types of its values."""


def language_tokens(config: Config) -> Mapping[str, int]:
    """Return a multilingual Whisper model's language tokens, by names such as `<|en|>`. Others have none."""
    if not config.get("is_multilingual", True):
        return {}
    return dict(config.get("lang_to_id", {}))


def _first_token(config: Config) -> int:
    token = config.get("decoder_start_token_id", config.get("bos_token_id"))
    if token is None:
        raise InputError("No config names the decoder's first token. Add the model's generation_config.json.")
    return int(token)


def _forced_tokens(config: Config) -> list[int]:
    """Return the forced tokens after the first. NOTHING stands where the config leaves the choice open."""
    forced = dict(config.get("forced_decoder_ids", ()))
    if "forced_bos_token_id" in config:
        forced[1] = config["forced_bos_token_id"]
    places = sorted(forced)
    if places != list(range(1, len(places) + 1)):
        raise InputError(
            f"The model's forced_decoder_ids are for the places {places}, and must run from 1 without a gap. "
            "Correct its generation config."
        )
    return [NOTHING if forced[place] is None else int(forced[place]) for place in places]


def _language_token(config: Config, language: str) -> int:
    tokens = language_tokens(config)
    name = f"<|{language_code(language)}|>"
    if name in tokens:
        return tokens[name]
    codes = ", ".join(sorted(known.strip("<|>") for known in tokens))
    way_out = f"Use one of: {codes}." if tokens else "Leave out --language."
    raise InputError(f"The model's generation config has no language {language!r}. {way_out}")


def _language_and_task(config: Config, language: str | None) -> list[int]:
    """Return Whisper's language and task tokens. Naming either overrules the older `forced_decoder_ids`."""
    language = language or config.get("language")
    task = config.get("task")
    if language is None and task is None:
        return _forced_tokens(config) or [NOTHING]
    task_token = config["task_to_id"][task or "transcribe"]
    if language is None or language == DETECT:
        return [NOTHING, task_token]
    return [_language_token(config, language), task_token]


def decoder_prompt(config: Config, language: str | None) -> tuple[int, ...]:
    """Return the prompt, with NOTHING in the place of a language that the model detects for each sample.

    Args:
        config: A generation config, without its null values.
        language: The user's choice, which overrules the config's.

    Raises:
        InputError: If the model lacks that language, or the config gives no prompt.
    """
    if language_tokens(config):
        forced = _language_and_task(config, language)
    elif language and language != DETECT:
        forced = [_language_token(config, language)]
    else:
        forced = [token for token in _forced_tokens(config) if token != NOTHING]
    no_timestamps = config.get("no_timestamps_token_id")
    prompt = [_first_token(config), *(token for token in forced if token != no_timestamps)]
    if no_timestamps is not None and not config.get("return_timestamps"):
        prompt.append(no_timestamps)
    return tuple(map(int, prompt))

"""How an encoder-decoder model writes: its graphs' conventional names, and the rules in its config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bitwright.errors import InputError
from bitwright.records.batch import Array

ENCODER, DECODER = "encoder_model", "decoder_model_merged"
STATES, MASK = "encoder_hidden_states", "encoder_attention_mask"
TOKENS, WRITTEN = "decoder_input_ids", "written"
"""The text that is scored, and the one that a candidate writes by itself. Neither has its last token."""
NOTHING = -1  # in place of a token: after the end, or a language that is still to be detected
_MOST_TOKENS = 128  # by hand: it bounds the time, and the weight of one text that never ends
FOLLOWED = (
    *("decoder_start_token_id", "bos_token_id", "eos_token_id", "pad_token_id", "forced_bos_token_id"),
    *("forced_eos_token_id", "forced_decoder_ids", "suppress_tokens", "begin_suppress_tokens", "max_length"),
    *("max_new_tokens", "min_length", "min_new_tokens", "no_repeat_ngram_size", "repetition_penalty"),
    *(
        "bad_words_ids",
        "lang_to_id",
        "task_to_id",
        "is_multilingual",
        "no_timestamps_token_id",
        "language",
        "task",
    ),
)
_NO_EFFECT = (
    *("use_cache", "transformers_version", "alignment_heads", "max_initial_timestamp_index"),
    *("prev_sot_token_id", "early_stopping", "length_penalty"),
)


def _ids(value: Any) -> tuple[int, ...]:
    return tuple(map(int, np.ravel([] if value is None else value)))


def _prompt(config: Mapping[str, Any], language: str | None, languages: Mapping[str, int]) -> list[int]:
    forced = dict(config.get("forced_decoder_ids") or ())
    forced |= {1: bos} if (bos := config.get("forced_bos_token_id")) is not None else {}
    if language:
        if (key := f"<|{language.strip('<|>').lower()}|>") not in languages:
            codes = ", ".join(sorted(name.strip("<|>") for name in languages))
            way_out = f"Use one of: {codes}." if languages else "Leave out --language."
            raise InputError(f"The model's generation config has no language {language!r}. {way_out}")
        forced[1] = languages[key]
    if languages:
        forced.setdefault(1, None)
        if config.get("task") or 2 not in forced:
            forced[2] = config["task_to_id"][config.get("task") or "transcribe"]
    if (start := config.get("decoder_start_token_id", config.get("bos_token_id"))) is None:
        raise InputError("No config names the decoder's first token. Add the model's generation_config.json.")
    prompt = [start, *(NOTHING if forced[at] is None else forced[at] for at in sorted(forced))]
    return [*prompt, *(x for x in _ids(config.get("no_timestamps_token_id")) if x not in prompt)]


@dataclass(frozen=True)
class Rules:
    """For greedy decoding. Lengths count the tokens after the prompt."""

    prompt: tuple[int, ...]
    languages: tuple[int, ...]
    ends: tuple[int, ...]
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]
    least: int
    most: int
    no_repeat: int
    penalty: float
    ignored: tuple[str, ...]
    """The config's settings that are not followed."""

    @classmethod
    def of(cls, config: Mapping[str, Any], language: str | None = None) -> Self:
        config = {key: value for key, value in config.items() if value is not None}
        try:
            languages = config.get("lang_to_id", {}) if config.get("is_multilingual", True) else {}
            prompt = _ids(_prompt(config, language or config.get("language"), languages))
            most = int(config.get("max_new_tokens", config.get("max_length", 1 << 30) - len(prompt)))
            banned = [_ids(word) for word in config.get("bad_words_ids", ())]
            others = [key for key, x in config.items() if key not in FOLLOWED + _NO_EFFECT and x and x != 1]
            return cls(
                prompt,
                _ids(list(languages.values())),
                _ids(config.get("eos_token_id")),
                _ids(config.get("suppress_tokens")) + tuple(word[0] for word in banned if len(word) == 1),
                _ids(config.get("begin_suppress_tokens")),
                int(config.get("min_new_tokens", config.get("min_length", 0) - len(prompt))),
                min(max(most, 1), _MOST_TOKENS),
                int(config.get("no_repeat_ngram_size", 0)),
                float(config.get("repetition_penalty", 1)),
                (
                    *others,
                    *["do_sample"] * bool(config.get("do_sample")),
                    *["bad_words_ids"] * any(x[1:] for x in banned),
                ),
            )
        except InputError:
            raise
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            raise InputError(
                f"The model's generation config is not as expected ({error}). Fetch it again."
            ) from error

    def choose(self, logits: Array, tokens: Array, may_end: bool) -> Array:
        """[samples]: the next tokens, from their logits and the tokens so far. The logits are changed."""
        made, span = tokens.shape[1] - len(self.prompt), self.no_repeat
        if self.penalty != 1:
            used = np.take_along_axis(logits, tokens, 1)
            np.put_along_axis(logits, tokens, np.where(used < 0, used * self.penalty, used / self.penalty), 1)
        if 0 < span <= tokens.shape[1]:
            grams = np.lib.stride_tricks.sliding_window_view(tokens, span, axis=1)
            rows, places = np.nonzero(
                (grams[..., :-1] == tokens[:, None, tokens.shape[1] - span + 1 :]).all(-1)
            )
            logits[rows, grams[rows, places, -1]] = -np.inf
        barred = self.suppressed + self.suppressed_first * (made == 0)
        barred += self.ends * (made < self.least or not may_end)
        logits[:, [token for token in barred if token < logits.shape[1]]] = -np.inf
        return np.asarray(logits.argmax(-1))


def room_for(length: int) -> int:
    """Set by hand: a candidate that goes on for so long, where the float model wrote `length`, is stuck."""
    return 2 * length + 16

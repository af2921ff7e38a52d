"""How an encoder-decoder model writes: its graphs' conventional names, and the rules in its config."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from bitwright.records.batch import Array
from bitwright.records.generation_settings import not_followed, refuse_other_methods
from bitwright.records.prompts import NOTHING as NOTHING
from bitwright.records.prompts import Config, decoder_prompt, language_tokens
from bitwright.support.errors import InputError

ENCODER = "encoder_model"
"""The encoder's file, without its suffix."""
DECODER = "decoder_model_merged"
"""The decoder's file, without its suffix. It has a branch for the first step and one for cached steps."""
STATES = "encoder_hidden_states"
"""The decoder's input for the encoder's result."""
MASK = "encoder_attention_mask"
"""The decoder's input that marks the padding in that result."""
TOKENS = "decoder_input_ids"
"""The text that is scored, without its last token."""
WRITTEN = "written"
"""The text that a candidate writes by itself, without its last token."""
CROSS_ATTENTIONS = "cross_attentions."
"""What the names of a decoder's attention to its encoder begin with, if it gives that."""

# The longest text that is written, which bounds the time. transformers' pipelines stop there, and Whisper's
# own at 224.
_MOST_TOKENS = 256
_UNLIMITED_POSITIONS = 1 << 30
_POSITION_LIMITS = ("max_target_positions", "max_decoder_position_embeddings", "max_position_embeddings")

Bias = tuple[tuple[int, ...], float]
"""Some tokens, and what is added to the last one's score where the others have just been written."""


@dataclass(frozen=True)
class Rules:
    """A generation config, as the driver follows it. Lengths count the tokens after the prompt.

    Attributes:
        prompt: The decoder's first tokens, with NOTHING for a language that is to be detected.
        forced: How many of the prompt's last tokens transformers counts as written, in a text's length.
        languages: Whisper's language tokens.
        ends: The tokens that end a text.
        forced_ends: The only choices for the last of `most` tokens; or none.
        least: The fewest tokens before an end.
        most: The length at which a text is cut.
        suppressed: Tokens that are never written.
        suppressed_first: Tokens that are not written first.
        biases: From `sequence_bias` and `bad_words_ids`.
        no_repeat: The size of the n-grams that a text may not repeat, or 0.
        penalty: The repetition penalty, or 1.
        source_no_repeat: The size of the n-grams that it may not copy from the encoder's tokens, or 0.
        source_penalty: The penalty on tokens that are not among the encoder's, or 1.
        end_boost: The length from which an end grows likelier, and the factor for each token more; or empty.
        renormalizes: Whether scores are made log probabilities again, after the rules have changed them.
        beams: The width of beam search, or 1 for greedy search.
        length_penalty: The power of its length that divides a finished beam's score.
        early_stopping: When beam search stops, as in transformers: True, False or "never".
        no_timestamps: Whisper's token. All that come after it in the vocabulary are timestamps.
        latest_start: The largest first timestamp, in steps from 0.
        ignored: The names of the config's settings that are not followed.
    """

    prompt: tuple[int, ...]
    forced: int
    languages: tuple[int, ...]
    ends: tuple[int, ...]
    forced_ends: tuple[int, ...]
    least: int
    most: int
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]
    biases: tuple[Bias, ...]
    no_repeat: int
    penalty: float
    source_no_repeat: int
    source_penalty: float
    end_boost: tuple[float, ...]
    renormalizes: bool
    beams: int
    length_penalty: float
    early_stopping: bool | str
    no_timestamps: int | None
    latest_start: int | None
    ignored: tuple[str, ...]

    @classmethod
    def of(cls, config: Config, language: str | None = None, model_config: Config | None = None) -> Self:
        """Read a generation config.

        Args:
            config: The content of `generation_config.json`.
            language: Whisper's, by its code or name. It overrules the config's.
            model_config: The content of `config.json`, for the decoder's length limit and older settings.

        Raises:
            InputError: If the config is malformed, or asks for a way of writing that cannot be checked.
        """
        try:
            return cls._read(_without_nulls(config), language, _without_nulls(model_config or {}))
        except InputError:
            raise
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            raise InputError(
                f"The model's generation config is not as expected ({error}). Fetch it again."
            ) from error

    @classmethod
    def _read(cls, config: Config, language: str | None, model_config: Config) -> Self:
        refuse_other_methods(config)
        is_whisper = "no_timestamps_token_id" in config or model_config.get("model_type") == "whisper"
        if is_whisper and "forced_decoder_ids" in model_config:
            config = {"forced_decoder_ids": model_config["forced_decoder_ids"], **config}
        prompt = decoder_prompt(config, language)
        forced = 0 if is_whisper else len(prompt) - 1
        limit = _most_tokens(config, len(prompt), forced, is_whisper)
        free_positions = _positions(model_config) - len(prompt)
        most = max(min(limit or _MOST_TOKENS, free_positions, _MOST_TOKENS), 1)
        # An end is forced at the config's own limit, and not where a text is cut sooner.
        forced_ends = _ids(config.get("forced_eos_token_id")) if most == limit else ()
        return cls(
            prompt=prompt,
            forced=forced,
            languages=_ids(list(language_tokens(config).values())),
            ends=_ids(config.get("eos_token_id")),
            forced_ends=forced_ends,
            least=_least_tokens(config, len(prompt), forced),
            most=most,
            suppressed=_ids(config.get("suppress_tokens")),
            suppressed_first=_ids(config.get("begin_suppress_tokens")),
            biases=_biases(config),
            no_repeat=int(config.get("no_repeat_ngram_size", 0)),
            penalty=_positive(config, "repetition_penalty"),
            source_no_repeat=int(config.get("encoder_no_repeat_ngram_size", 0)),
            source_penalty=_positive(config, "encoder_repetition_penalty"),
            end_boost=_end_boost(config),
            renormalizes=bool(config.get("renormalize_logits")),
            beams=max(int(config.get("num_beams", 1)), 1),
            length_penalty=float(config.get("length_penalty", 1)),
            early_stopping=config.get("early_stopping", False),
            no_timestamps=_optional_int(config, "no_timestamps_token_id"),
            latest_start=_optional_int(config, "max_initial_timestamp_index"),
            ignored=not_followed(config),
        )

    @property
    def detects_language(self) -> bool:
        """Whether the model chooses each sample's language for itself."""
        return NOTHING in self.prompt

    @property
    def writes_timestamps(self) -> bool:
        """Whether it is a Whisper model whose prompt asks for timestamps."""
        return self.no_timestamps is not None and self.no_timestamps not in self.prompt

    def has_timestamps(self, vocabulary: int) -> bool:
        """Whether a model with so many logits can write timestamps."""
        return self.no_timestamps is not None and vocabulary > self.no_timestamps + 1

    def is_timestamp(self, tokens: Array) -> Array:
        """Mark the timestamps among `tokens`, of any shape, in a bool array of that shape."""
        if self.no_timestamps is None:
            return np.zeros(tokens.shape, bool)
        return tokens > self.no_timestamps

    def with_timestamps(self) -> Self:
        """Return Whisper's rules with timestamps turned on. The first one takes the prompt's last place."""
        if self.writes_timestamps:
            return self
        return replace(self, prompt=self.prompt[:-1], most=self.most + 1)


def _without_nulls(config: Config) -> Config:
    return {key: value for key, value in config.items() if value is not None}


def _ids(tokens: ArrayLike | None) -> tuple[int, ...]:
    """Read a setting that may be one token, a list of them or absent."""
    if tokens is None:
        return ()
    return tuple(map(int, np.ravel(tokens)))


def _optional_int(config: Config, name: str) -> int | None:
    return int(config[name]) if name in config else None


def _positive(config: Config, name: str) -> float:
    value = float(config.get(name, 1))
    if not value > 0:
        raise ValueError(f"{name} is {value}")
    return value


def _positions(model_config: Config) -> int:
    """Return the most tokens that the decoder takes."""
    decoder = model_config.get("decoder") or model_config
    limits = [decoder[key] for key in _POSITION_LIMITS if decoder.get(key)]
    return int(limits[0]) if limits else _UNLIMITED_POSITIONS


def _most_tokens(config: Config, prompt_length: int, forced: int, is_whisper: bool) -> int | None:
    """Return the config's limit on the tokens after the prompt, if it has one."""
    if "max_new_tokens" in config:
        return max(int(config["max_new_tokens"]) - forced, 1)
    if "max_length" not in config:
        return None
    limit = int(config["max_length"])
    if not is_whisper:  # Whisper's `generate` adds its prompt to the limit
        limit -= prompt_length
    return max(limit, 1)


def _least_tokens(config: Config, prompt_length: int, forced: int) -> int:
    if "min_new_tokens" in config:
        return int(config["min_new_tokens"]) - forced
    return int(config.get("min_length", 0)) - prompt_length


def _end_boost(config: Config) -> tuple[float, ...]:
    if "exponential_decay_length_penalty" not in config:
        return ()
    start, factor = config["exponential_decay_length_penalty"]
    return float(start), float(factor)


def _biases(config: Config) -> tuple[Bias, ...]:
    """Read `sequence_bias`, and `bad_words_ids` as infinite biases. An end cannot be a bad word."""
    given = config.get("sequence_bias", ())
    pairs = given.items() if isinstance(given, dict) else given
    biases = [(_ids(tokens), float(bias)) for tokens, bias in pairs]
    ends = [(token,) for token in _ids(config.get("eos_token_id"))]
    bad_words = [_ids(word) for word in config.get("bad_words_ids", ())]
    biases += [(word, -np.inf) for word in bad_words if word not in ends]
    return tuple((tokens, bias) for tokens, bias in biases if tokens)
